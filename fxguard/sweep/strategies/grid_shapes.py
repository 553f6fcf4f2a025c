"""Split a grid into classes that take one path, prove each with a symbolic run, and check it with real ones.

A grid has many classes, most of them narrow. So where a real run contradicts a proof, only that piece of the class is
left to the probes.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...contract.cover import Basis, Cover
from ...contract.points import Points
from ...contract.records import CallKey, Case
from ...core.formula import Dim
from ...core.shortcuts import Declined
from ...grid import BATCH_AXIS
from ...record.proof import Proof
from ...record.recorder import NeedsData
from ..entries import Entry, Inferred
from ..ledger import Known
from ..runner import Runner
from .grid_values import examine_values, has_lookups
from .shapes import telling_lengths
from .strategy import AtStake, Strategy


def prove_from_shapes(runner: Runner, known: Known) -> Iterator[Entry]:
    """Cover as much of the grid with proofs as is quick. The first path that needs data ends that."""
    grid, layout = known.points.grid, runner.example.axis_layout
    if reason := known.needs_real_runs or runner.unprovable.get(grid):
        yield Declined(reason)
    elif layout is None or not layout.regular:
        yield Declined("the shapes of its inputs do not follow from the lengths")
    else:
        try:
            yield from _GridProver(runner, known).prove_each_class()
        except NeedsData as error:
            if not runner.proofs_on(grid):
                runner.unprovable[grid] = str(error)
            yield Declined(str(error))


class _GridProver:
    def __init__(self, runner: Runner, known: Known) -> None:
        self.runner, self.known, self.policy, self.grid = runner, known, runner.policy, known.points.grid
        self.usual = Case(runner.reference.size)  # whose batch size may not have been asked for
        self.spot_budget = float(runner.policy.spot_cost)

    def prove_each_class(self) -> Iterator[Entry]:
        policy, unseen = self.policy, self.known.left
        hint, pinned, work = self.usual, 0, 0
        for _ in range(policy.most_grid_classes):
            proof = self._prove(hint)
            for call, points in proof.raising.items():
                yield from self._confirm_failing(points & unseen, call.key)
            symbolic = self.runner.cover(proof.trace).speaking_for(proof.points & unseen)
            if symbolic.symptom:
                yield from self._confirm_failing(symbolic.points, None)
            elif symbolic.points:
                yield from self._confirm_working(proof, symbolic)
                pinned += _is_pinned(symbolic.points)
            unseen, work = unseen - proof.reached, work + proof.work
            is_stuck = hint in unseen  # its own guards exclude it
            if not unseen or is_stuck or pinned >= policy.most_pinned_classes or work > policy.formula_work_in_all:
                return
            self.runner.clock.require()
            # The widest classes lie around the example. Never a large batch first: the code may loop over its rows.
            hint = unseen.nearest({BATCH_AXIS: 1, **self.grid.example_lengths})

    def _prove(self, hint: Case) -> Proof:
        runner = self.runner
        is_new = not any(hint in proof.points for proof in runner.proofs_on(self.grid))
        if is_new and runner.program.plan and hint in self.known.runnable and runner.can_afford(hint):
            runner.try_run(hint)  # it shows the calls that the repairs make, so that shape rules can serve for them
        return runner.prove(hint, Points.all_of(self.grid))

    def _confirm_failing(self, points: Points, call: CallKey | None) -> Iterator[Entry]:
        """Let a run at the first point speak for all these, if it fails in that call and no spot run works.

        That run has torch's own error, with numbers in it.
        """
        runnable = points & self.known.runnable
        if not runnable:
            return
        witness = self.runner.run_if_it_fits(runnable.first) or self.runner.run_without_data(runnable.first)
        symptom = witness.symptom
        if symptom is None or (call and (symptom.call is None or symptom.call.key != call)):
            return
        if all(spot.symptom for spot in self._spot_runs(runnable)):
            yield from self.known.for_what_is_left(witness, points, Basis.PROVEN)

    def _confirm_working(self, proof: Proof, symbolic: Cover) -> Iterator[Entry]:
        """Let a proof speak for each piece of its class whose values are safe, and in which no real run fails."""
        runner, known = self.runner, self.known
        safe = yield from examine_values(runner, known, symbolic)
        needs_its_end = has_lookups(symbolic)
        for piece in _pieces(proof, symbolic):
            piece &= safe
            runnable = piece & known.runnable
            if not runnable:
                continue
            has_reference = self.usual in piece and not runner.cover(runner.reference).symptom
            wanted = [] if has_reference else [self._one_to_run(runnable)]
            wanted += runnable.far_ends() if needs_its_end else []
            runs = [*filter(None, map(runner.run_if_it_fits, wanted)), *self._spot_runs(runnable)]
            if any(run.symptom for run in runs):
                continue
            for run in runs:
                yield from known.for_what_is_left(run, known.point_of(run), run.basis)
            if not runs and not has_reference and not runner.program.is_meta:
                yield Inferred(piece)  # neither its values nor its backward were seen
            yield from known.for_what_is_left(symbolic, piece, Basis.PROVEN)

    def _one_to_run(self, points: Points) -> Case:
        """Return one of these points, and if possible one that has been run already."""
        return next((case for case in self.runner.real if case.is_plain and case in points), points.first)

    def _spot_runs(self, points: Points) -> Iterator[Cover]:
        """Make the real runs that are cheap enough to make in any case: a class's ends, and its shortest lengths."""
        runner, policy = self.runner, self.policy
        for case in points.far_ends():  # sums that overflow show there first
            if self.spot_budget > 0 and runner.can_afford(case) and runner.cost_at(case) < policy.largest_size_cost:
                yield from self._spot_run(case)
        if self.spot_budget <= 0:
            return
        cases = [points.last]
        for axis in self.grid.names[1:]:
            shortest = points.sizes_on(axis).array()[: policy.spots_on_an_axis].tolist()
            cases += [points.nearest({axis: length, BATCH_AXIS: self.usual.size}) for length in shortest]
        for case in cases:
            if runner.cost_at(case) < self.spot_budget:
                yield from self._spot_run(case)

    def _spot_run(self, case: Case) -> Iterator[Cover]:
        if cover := self.runner.run_if_it_fits(case):
            self.spot_budget -= cover.trace.cost
            yield cover


def _is_pinned(points: Points) -> bool:
    """Whether a class has one length alone on an axis that has several. A length of one is often a special case."""
    lengths = [points.sizes_on(axis.name) for axis in points.grid.axes[1:] if len(axis.sizes) > 1]
    return any(len(each) == 1 and each.first > 1 for each in lengths)


def _pieces(proof: Proof, symbolic: Cover) -> list[Points]:
    """Split a class by which of its lengths are one or none. `std` is NaN there, and its shape is as ever."""
    pieces = [symbolic.points]
    for formula in telling_lengths([call for call in proof.trace.calls if call not in proof.ruled]):
        for most in (0, 1):
            short = Points(symbolic.points.grid, symbolic.where(lambda at: at(Dim(0, formula)) <= most))
            pieces = [part for piece in pieces for part in (piece & short, piece - short) if part]
    return pieces


STRATEGY = Strategy("the other lengths", prove_from_shapes, AtStake.LEFT)
