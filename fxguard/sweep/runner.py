"""The traces of one program: each is made once, and handed on to the next round if a repair cannot have changed it."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ..contract.cover import Basis, Cover
from ..contract.listener import Listener
from ..contract.records import Case, Trace
from ..core.clock import Clock
from ..isolate.machine import NoEngine
from ..record import symbolic
from ..record.program import Program
from ..record.real import Samples, run_with_listener
from ..record.repeats import run_fairly
from ..record.row_wise import proof_by_rows
from ..record.silent import silent_symptom
from ..repair import Plan
from ..sizes import SizeSet
from .footprint import Footprint, largest_where
from .kernels.catalog import KernelCatalog


class Runner:
    """A cover that it gives stands for its own size alone, and has its symptom once there is a `reference`."""

    def __init__(self, program: Program) -> None:
        self.program, self.policy, self.clock = program, program.policy, program.clock
        self.kernels = KernelCatalog()
        self.real: dict[Case, Trace] = {}
        self.concrete: dict[int, Trace] = {}  # on fake tensors
        self.symbolic: list[Trace] = []
        self.samples: dict[Trace, Samples] = {}  # of thorough runs, until their kernels are learnt
        self.reference: Trace | None = None  # a run of two or more rows, which shows what a right output looks like
        self.ran = SizeSet()
        self.without_engine: dict[int, str] = {}  # the sizes at which cuDNN found no kernel, each with its words
        self.has_many_classes = False  # symbolic runs were tried, and each covered too few sizes
        self._covers: dict[Trace, Cover] = {}
        self._footprint: tuple[object, Footprint] | None = None  # with what it was made from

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

    def run(self, case: Case, thorough: bool = False, brief: bool = False, timed: bool = True) -> Cover:
        """A real run, or on the meta device the nearest thing to one. If `timed`, it may raise OutOfTime."""
        if self.program.is_meta:
            return self.run_without_data(case.size)
        if case not in self.real or (thorough and not self.real[case].thorough):
            samples: Samples | None = {} if thorough else None
            clock = self._clock_for(case) if timed else None
            try:
                trace = self.real[case] = run_fairly(self.program, case, self.reference, clock, samples, brief)
            except NoEngine as error:
                self.without_engine[case.size] = error.reason()
                raise
            self.ran |= [case.size]
            if samples:
                self.samples[trace] = samples
        return self.cover(self.real[case])

    def run_without_data(self, size: int) -> Cover:
        if size not in self.concrete:
            self.concrete[size] = symbolic.run_concrete(self.program, size, self.evidence(), self.boundary())
        return self.cover(self.concrete[size])

    def run_symbolic(self, hint: int, sizes: SizeSet) -> Cover:
        trace = next((trace for trace in self.symbolic if hint in trace.valid_for), None)
        if trace is None:
            trace = self._prove(hint, sizes)
            self.symbolic.append(trace)
        return self.cover(trace)

    def _prove(self, hint: int, sizes: SizeSet) -> Trace:
        real = self.real.get(Case(hint))
        # With a plan, the real run may be an earlier round's, which met none of the repairs.
        if real and not self.program.plan and (proof := proof_by_rows(self.program, real, sizes)):
            return proof
        return symbolic.run_symbolic(self.program, hint, sizes, self.evidence(), self.boundary(), guarded=real is None)

    def trial(self, case: Case, plan: Plan) -> Cover:
        """A run with extra repairs, which is not kept."""
        program = self.program.with_repairs(plan)
        if program.is_meta:
            trace = symbolic.run_concrete(program, case.size, self.evidence(), None, case.lengths)
            return self._judged(trace, program)
        return self._judged(run_fairly(program, case, self.reference, self._clock_for(case)), program)

    def listen(self, case: Case, listener: Listener) -> Cover:
        """A forward whose tensors the listener sees. It is not kept."""
        return _unjudged(run_with_listener(self.program, case, listener, self._clock_for(case)))

    def _clock_for(self, case: Case) -> Clock:
        """Raises OutOfTime rather than start a run that would not end in time."""
        cost = self.cost_at(case.size)
        if cost > self.policy.trifling_cost:
            self.clock.require(cost)
        return self.clock

    def explore(self, cases: Iterable[Case], budget: float) -> Iterator[Cover]:
        """Run cases in turn until they have cost `budget`."""
        for case in cases:
            cost = 0.0 if case in self.real else self.cost_at(case.size)
            if cost:
                self.clock.require(cost)
            with self.clock.running(cost):
                cover = self.run(case)
            yield cover
            budget -= cover.trace.cost
            if budget <= 0:
                return

    def forget_calls(self, cover: Cover) -> Cover:
        """Keep only the outcome of a run that worked, to save memory."""
        bare = replace(cover.trace, calls=(), reads=(), stored_nans=())
        copy = _unjudged(bare)  # whose values no longer lead to the calls
        bare = replace(bare, output=copy.output, results=dict(copy.outputs()))
        del self._covers[cover.trace]
        if bare.real:
            self.real[bare.case] = bare
        else:
            self.concrete[bare.size] = bare
        return replace(cover, trace=bare)

    def evidence(self) -> list[Trace]:
        return [*self.real.values(), *self.concrete.values()]

    def boundary(self) -> symbolic.Boundary | None:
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

    def footprint(self) -> Footprint | None:
        """None until some run has worked."""
        measured = [trace for trace in self.evidence() if trace.calls and trace.case == Case(trace.size)]
        largest = max((trace.size for trace in measured if not trace.error), default=0)
        # It is made again only when that would tell it something new, since its making takes as long as a run.
        state = largest.bit_length(), min(len(measured), 2), len(self.symbolic)
        if largest and (self._footprint is None or self._footprint[0] != state):
            self._footprint = state, Footprint(measured, self.symbolic)
        return self._footprint[1] if self._footprint else None

    def bytes_at(self, size: int) -> float:
        """What a real run needs for its activations. With no run that works, as much as a failed one had made."""
        if footprint := self.footprint():
            return footprint.at(size)
        return max((trace.bytes * size / trace.size for trace in self.real.values()), default=0)

    def largest_within(self, allowance: int, limit: int) -> int:
        """The largest size up to `limit` whose real run needs at most `allowance` bytes."""
        return largest_where(lambda size: self.bytes_at(size) <= allowance, limit)

    def largest_to_probe(self) -> int:
        return max(self.largest_within(memory, limit) for memory, limit in self.policy.probe_limits)

    def cost_at(self, size: int) -> float:
        """Roughly what a real run costs."""
        costs = (trace.cost * max(size / trace.size, 1) for trace in self.real.values() if not trace.error)
        in_line = min(costs, default=0.0)
        return in_line and max(in_line, self.policy.cost(0, int(self.bytes_at(size)), self.program.training))

    def can_afford(self, size: int) -> bool:
        """Whether a real run that is not strictly needed is small enough to be worth making."""
        return self._fits(size, self.policy.optional_bytes, self.policy.optional_size)

    def can_run(self, size: int) -> bool:
        """The same for a run that alone can tell what the model does."""
        return any(self._fits(size, memory, limit) for memory, limit in self.policy.probe_limits)

    def _fits(self, size: int, allowance: int, limit: int) -> bool:
        if self.program.is_meta:
            return False
        return size <= max(self.program.example.size, 2) or (size <= limit and self.bytes_at(size) <= allowance)


def _unjudged(trace: Trace) -> Cover:
    return Cover(trace, SizeSet([trace.size]), Basis.RAN if trace.real else Basis.PROVEN, trace.error)
