"""The traces of one program: each is made once, and handed on to the next round if a repair cannot have changed it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ..contract.cover import Basis, Cover
from ..contract.records import Case, Trace
from ..repair import Plan
from ..run import symbolic
from ..run.program import Program
from ..run.real import Samples, run_real
from ..run.silent import silent_symptom
from ..sizes import SizeSet
from .clock import Clock
from .kernel_catalog import KernelCatalog


class Runner:
    """A cover that it gives stands for its own size alone, and has its symptom once there is a `reference`."""

    def __init__(self, program: Program) -> None:
        self.program, self.policy = program, program.policy
        self.kernels = KernelCatalog()
        self.real: dict[Case, Trace] = {}
        self.concrete: dict[int, Trace] = {}  # on fake tensors
        self.symbolic: list[Trace] = []
        self.samples: dict[Trace, Samples] = {}  # of thorough runs, until their kernels are learnt
        self.reference: Trace | None = None  # a run of two or more rows, which shows what a right output looks like
        self.ran = SizeSet()
        self.has_many_classes = False  # symbolic runs were tried, and each covered too few sizes
        self._covers: dict[Trace, Cover] = {}

    def with_repairs(self, plan: Plan, stale: Collection[Trace]) -> Runner:
        """The next round's runner. A repair does nothing where the model works, so most such traces are kept."""

        def holds(trace: Trace) -> bool:
            return trace not in stale and not self._covers.get(trace, _unjudged(trace)).symptom

        result = Runner(self.program.with_repairs(plan))
        result.real = {case: trace for case, trace in self.real.items() if holds(trace)}
        result.concrete = {size: trace for size, trace in self.concrete.items() if holds(trace)}
        result.symbolic = list(filter(holds, self.symbolic))
        result.kernels, result.has_many_classes = self.kernels, self.has_many_classes
        return result

    def run(self, case: Case, thorough: bool = False, brief: bool = False) -> Cover:
        """A real run, or for a model on the meta device the nearest thing to one."""
        if self.program.is_meta:
            return self.run_without_data(case.size)
        if case not in self.real or (thorough and not self.real[case].thorough):
            samples: Samples | None = {} if thorough else None
            trace = self.real[case] = run_real(self.program, case, samples=samples, brief=brief)
            self.ran |= [case.size]
            if samples:
                self.samples[trace] = samples
        return self.cover(self.real[case])

    def run_without_data(self, size: int) -> Cover:
        if size not in self.concrete:
            self.concrete[size] = symbolic.run_concrete(self.program, size, self.evidence(), self._boundary())
        return self.cover(self.concrete[size])

    def run_symbolic(self, hint: int, sizes: SizeSet) -> Cover:
        trace = next((trace for trace in self.symbolic if hint in trace.valid_for), None)
        if trace is None:
            is_new_path = Case(hint) not in self.real
            trace = symbolic.run_symbolic(self.program, hint, sizes, self.evidence(), self._boundary(), is_new_path)
            self.symbolic.append(trace)
        return self.cover(trace)

    def trial(self, case: Case, plan: Plan) -> Cover:
        """A run with extra repairs, which is not kept."""
        program = self.program.with_repairs(plan)
        if program.is_meta:
            return self._judged(symbolic.run_concrete(program, case.size, self.evidence(), None), program)
        return self._judged(run_real(program, case), program)

    def explore(self, cases: Iterable[Case], budget: float, clock: Clock) -> Iterator[Cover | None]:
        """Run cases in turn until they have cost `budget`. Ends with None if the clock stops that."""
        for case in cases:
            cost = self.cost_at(case.size)
            if not clock.allows(cost):
                yield None
                return
            with clock.running(cost):
                cover = self.run(case)
            yield cover
            budget -= cover.trace.cost
            if budget <= 0:
                return

    def forget_calls(self, cover: Cover) -> Cover:
        """Keep only the outcome of a run that worked, to save memory."""
        bare = replace(cover.trace, calls=(), reads=(), stored_nans=())
        bare = replace(bare, output=_unjudged(bare).output)  # whose values no longer lead to the calls
        del self._covers[cover.trace]
        if bare.real:
            self.real[bare.case] = bare
        else:
            self.concrete[bare.size] = bare
        return replace(cover, trace=bare)

    def evidence(self) -> list[Trace]:
        return [*self.real.values(), *self.concrete.values()]

    def _boundary(self) -> symbolic.Boundary | None:
        return None if self.program.is_meta else self.kernels.stand_in

    def cover(self, trace: Trace) -> Cover:
        if self.reference is None:
            return _unjudged(trace)
        if trace not in self._covers:
            self._covers[trace] = self._judged(trace, self.program)
        return self._covers[trace]

    def _judged(self, trace: Trace, program: Program) -> Cover:
        if trace.error or self.reference is None:
            return _unjudged(trace)
        return replace(_unjudged(trace), symptom=silent_symptom(program, trace, self.reference))

    def largest_within(self, allowance: int) -> int:
        """The largest size whose real run needs at most `allowance` bytes for activations."""
        return allowance * self.reference.size // max(self.reference.bytes, 1) if self.reference else 0

    def cost_at(self, size: int) -> float:
        """Roughly what a real run costs."""
        costs = (trace.cost * max(size / trace.size, 1) for trace in self.real.values() if not trace.error)
        return min(costs, default=0.0)

    def can_afford(self, size: int) -> bool:
        """Whether a real run that is not strictly needed is small enough to be worth making."""
        optional = min(self.largest_within(self.policy.optional_bytes), self.policy.optional_size)
        return not self.program.is_meta and size <= max(self.program.example.size, 2, optional)


def _unjudged(trace: Trace) -> Cover:
    return Cover(trace, SizeSet([trace.size]), Basis.RAN if trace.real else Basis.PROVEN, trace.error)
