"""Run the model along each axis and at the corners of a grid, for the points that no proof has decided."""

from __future__ import annotations

from collections.abc import Iterator

from ...contract.cover import Basis, Cover
from ...contract.records import Case
from ...core.clock import OutOfTime
from ...core.shortcuts import Declined
from ...record.recorder import NeedsData
from ...sizes import SizeSet, union
from ..entries import Entry, Unknown
from ..grid_pattern import GridProber, chart
from ..ledger import Known
from ..pattern import UNKNOWN, Probe
from ..runner import Runner
from .grid_values import has_lookups, has_tables
from .strategy import AtStake, Strategy


def probe_points(runner: Runner, known: Known) -> Iterator[Entry]:
    """Let each probe speak for the points that are taken to be like it. Any other point is undecided."""
    policy, reference = runner.policy, runner.cover(runner.reference)
    if not known.left & known.runnable:
        yield Declined("no point is left")
        return
    can_fake = not known.needs_real_runs and not has_lookups(reference, counted_too=True)  # fakes run off no table
    runs = _PointRuns(runner, can_fake)
    budgets = policy.probe_cost, policy.every_size_cost
    prober = GridProber(runs.probe, runs.cost_at, *budgets, has_tables(reference), policy, runner.clock)
    for case, points in chart(prober, known.left & known.runnable, _batch_classes(runner, known)).items():
        cover = runs.covers[case]
        basis = cover.basis if points == known.point_of(cover) else Basis.INFERRED
        yield from known.for_what_is_left(cover, points, basis)
    left = (known.left & known.runnable) - known.undecided
    if runner.program.is_meta:
        yield Unknown(left, "the model has no data on the meta device, and shapes alone cannot tell")
    elif runner.clock.left <= 0:
        raise OutOfTime
    else:
        yield Unknown(left, "only runs point by point can tell, and they are too large or follow no pattern")


def _batch_classes(runner: Runner, known: Known) -> list[SizeSet]:
    """Group the batch sizes that should behave alike: those that work, one row, and those that fail at one place."""
    assert known.batch_sweep is not None
    failing: dict[object, SizeSet] = {}
    for cover in known.batch_sweep.covers:
        if cover.symptom and cover.case.is_plain:
            failing[cover.symptom.location] = cover.sizes | failing.get(cover.symptom.location, ())
    special = [SizeSet([1]), *(sizes.above(1) for sizes in failing.values())]
    special = [sizes for sizes in special if sizes]
    last = runner.policy.most_batch_classes - 2
    return [known.sizes - union(special), *special[:last], union(special[last:])]


class _PointRuns:
    """Runs the points that the chart asks for, and keeps each run."""

    def __init__(self, runner: Runner, can_fake: bool) -> None:
        """With `can_fake`, large points run on fake tensors."""
        self.runner, self.can_fake = runner, can_fake
        self.covers: dict[Case, Cover] = {}

    def cost_at(self, case: Case) -> float:
        if self._is_faked(case):
            return self.runner.policy.fake_cost(len(self.runner.reference.calls))
        return self.runner.cost_at(case)

    def probe(self, case: Case) -> Probe:
        cover = self._run(case)
        if cover is None:
            return Probe(UNKNOWN, 0.0)
        self.covers[case] = cover
        # The label names no module, since each level of a U-Net fails on the same line, and at lengths of its own.
        return Probe(cover.symptom and (cover.symptom.kind, cover.symptom.location), cover.trace.cost)

    def _is_faked(self, case: Case) -> bool:
        return self.can_fake and case not in self.runner.real and not self.runner.can_afford(case)

    def _run(self, case: Case) -> Cover | None:
        if self._is_faked(case):
            try:
                return self.runner.run_without_data(case)
            except NeedsData:
                self.can_fake = False
        return self.runner.run_if_it_fits(case)


STRATEGY = Strategy("the other lengths", probe_points, AtStake.LEFT)
