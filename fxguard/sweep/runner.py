"""Make the runs of one program: real ones, ones on fake tensors at one point, and symbolic ones.

Each is made once. It is handed on to the next round if no repair can have changed it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from ..contract.cover import Basis, Cover
from ..contract.listener import Listener
from ..contract.points import Points
from ..contract.records import Case, Trace
from ..core.clock import Clock
from ..core.progress import decisions
from ..core.shortcuts import Declined
from ..grid import Grid
from ..isolate.machine import NoEngine, OutOfMemory
from ..record import symbolic
from ..record.invoker import KernelStandIn
from ..record.program import Program
from ..record.proof import Proof
from ..record.real import Samples, run_with_listener
from ..record.repeats import run_fairly
from ..record.row_wise import proof_by_rows
from ..record.silent import silent_symptom
from ..repair import Plan
from ..sizes import SizeSet
from .estimator import Estimator
from .kernels.catalog import KernelCatalog


class Runner(Estimator):
    """Serves one mode in one round, for the batch and for the whole grid alike.

    A cover that it returns speaks for its own batch size alone. Once there is a reference, the cover's symptom is also
    set for what goes wrong without raising. Any run may raise OutOfMemory and OutOfTime.
    """

    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self.kernels = KernelCatalog()
        self.kernel_arguments: dict[Trace, Samples] = {}  # of thorough runs, until their kernels are learnt
        self.ran = SizeSet()  # the batch sizes that this runner has really run at the example's lengths
        self.without_engine: dict[Case, str] = {}  # where cuDNN found no kernel, with its words
        self.unprovable: dict[Grid, str] = {}  # why symbolic runs are not worth trying again, in any round
        self._covers: dict[Trace, Cover] = {}

    def with_repairs(self, plan: Plan, stale: Collection[Trace], keeps_proofs: bool) -> Runner:
        """Return the next round's runner, with the runs that worked and are not `stale`.

        An exact repair does nothing where the model works, so those runs need not be made again. Proofs that are kept
        take each repair on trust. That serves to see what lies behind a fault, and gives no verdict on a repair.
        """
        result = Runner(self.program.with_repairs(plan))
        result.kernels, result.unprovable = self.kernels, dict(self.unprovable)
        if not all(repair.exact for _, repair in plan):
            return result

        def holds(trace: Trace) -> bool:
            return trace not in stale and not self._covers.get(trace, _unjudged(trace)).symptom

        result.real = {case: trace for case, trace in self.real.items() if holds(trace)}
        result.concrete = {case: trace for case, trace in self.concrete.items() if holds(trace)}
        repaired = {site for site, _ in result.program.plan}
        for proof in self.proofs:
            if keeps_proofs and holds(proof.trace):
                # The batch alone has so few classes that those which failed are simply proven again.
                result.proofs.append(proof.past(repaired) if proof.among.has_other_axes else proof)
        return result

    def run(self, case: Case, thorough: bool = False, brief: bool = False, timed: bool = True) -> Cover:
        """Make a real run, or on the meta device the nearest thing to one.

        `run_real` says what `thorough` and `brief` mean. A run that is not `timed` is made however late it is.
        """
        if self.program.is_meta:
            return self.run_without_data(Case(case.size, lengths=case.lengths))
        trace = self.real.get(case)
        lacks_something = trace and thorough and (not trace.thorough or (trace.skipped_backward and not brief))
        if trace is None or lacks_something:
            trace = self.real[case] = self._run_for_real(case, thorough, brief, timed)
        return self.cover(trace)

    def _run_for_real(self, case: Case, thorough: bool, brief: bool, timed: bool) -> Trace:
        arguments: Samples | None = {} if thorough else None
        clock = self._clock_for(case) if timed else None
        try:
            trace = run_fairly(self.program, case, self._reference, clock, arguments, brief)
        except NoEngine as error:
            self.without_engine[case] = error.reason()
            raise
        if not case.lengths:
            self.ran |= [case.size]
        if arguments:
            self.kernel_arguments[trace] = arguments
        return trace

    def try_run(self, case: Case, thorough: bool = False, timed: bool = True) -> Cover | None:
        """Make a run that the caller can do without. Returns None if it runs out of memory."""
        with contextlib.suppress(OutOfMemory):
            return self.run(case, thorough, timed=timed)
        return None

    def run_if_it_fits(self, case: Case) -> Cover | None:
        """Make a run that the caller can do without.

        Returns None if it is too large to start, or runs out of memory.
        """
        return self.try_run(case) if case in self.real or self.can_run(case) else None

    def run_without_data(self, case: Case) -> Cover:
        """Make a run on fake tensors at one point. Raises NeedsData if the model cannot run so."""
        if case not in self.concrete:
            earlier = self.at_example_lengths()
            self.concrete[case] = symbolic.run_concrete(self.program, case, earlier, self.kernel_stand_in)
        return self.cover(self.concrete[case])

    def prove(self, hint: Case, among: Points) -> Proof:
        """Return a proof for those of these points that take the same path as `hint`. It may raise NeedsData."""
        for proof in self.proofs_on(among.grid):
            if hint in proof.points or hint == proof.hint:
                return proof
        proof = self._prove_anew(hint, among)
        for op, reason in proof.declined.items():
            decisions.debug("the shape rule of %s declines: %s", op, reason)
        self.proofs.append(proof)
        return proof

    def _prove_anew(self, hint: Case, among: Points) -> Proof:
        real, earlier = self.real.get(hint), self.at_example_lengths()
        if among.has_other_axes:
            earlier = [self.reference, *earlier, *(trace for trace in self.real.values() if trace.case.lengths)]
        elif real:
            proof = proof_by_rows(self.program, real, among)
            if not isinstance(proof, Declined):
                return proof
            decisions.debug("the proof by rows declines: %s", proof.reason)
        is_new_path = real is None or not real.thorough
        return symbolic.run_symbolic(self.program, hint, among, earlier, self.kernel_stand_in, is_new_path)

    def trial(self, case: Case, plan: Plan = ()) -> Cover:
        """Make a run that is not kept, with any extra repairs in place."""
        program = self.program.with_repairs(plan)
        if program.is_meta:
            return self._judged(symbolic.run_concrete(program, case, self.at_example_lengths(), None), program)
        return self._judged(run_fairly(program, case, self._reference, self._clock_for(case)), program)

    def listen(self, case: Case, listener: Listener) -> Cover:
        """Run a forward, and show its tensors to the listener. The run is not kept."""
        return _unjudged(run_with_listener(self.program, case, listener, self._clock_for(case)))

    def explore(self, cases: Iterable[Case], budget: float) -> Iterator[Cover]:
        """Run cases in turn until they have cost `budget`."""
        for case in cases:
            cost = 0.0 if case in self.real else self.cost_at(case)
            if cost:
                self.clock.require(cost)
            with self.clock.running(cost):
                cover = self.run(case)
            yield cover
            budget -= cover.trace.cost
            if budget <= 0:
                return

    def _clock_for(self, case: Case) -> Clock:
        """Return the clock for a real run. Raises OutOfTime rather than start one that would not end in time."""
        cost = self.cost_at(case)
        if cost > self.policy.trifling_cost:
            self.clock.require(cost)
        return self.clock

    def forget_calls(self, cover: Cover) -> Cover:
        """Keep only the outcome of a run that worked, to save memory. Returns the cover of what is kept."""
        bare = replace(cover.trace, calls=(), reads=(), stored_nans=())
        copy = _unjudged(bare)  # whose values no longer lead to the calls
        bare = replace(bare, output=copy.output, results=dict(copy.outputs()))
        del self._covers[cover.trace]
        (self.real if bare.real else self.concrete)[bare.case] = bare
        return replace(cover, trace=bare)

    @property
    def kernel_stand_in(self) -> KernelStandIn | None:
        """What runs on fake tensors call in place of a kernel. On the meta device no kernel has been learnt."""
        return None if self.program.is_meta else self.kernels.stand_in

    def cover(self, trace: Trace) -> Cover:
        """Return a trace as a cover of its own batch size, with its symptom."""
        if not self.has_reference:
            return _unjudged(trace)
        if trace not in self._covers:
            self._covers[trace] = self._judged(trace, self.program)
        return self._covers[trace]

    def _judged(self, trace: Trace, program: Program) -> Cover:
        """Return a cover whose symptom also says if the result is wrong by the reference."""
        if trace.error or not self.has_reference:
            return _unjudged(trace)
        return replace(_unjudged(trace), symptom=silent_symptom(program, trace, self.reference))


def _unjudged(trace: Trace) -> Cover:
    return Cover(trace, Points.of_sizes([trace.size]), Basis.RAN if trace.real else Basis.PROVEN, trace.error)
