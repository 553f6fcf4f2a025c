"""Run the model itself along lines and at corners, for the points that no symbolic run has decided."""

from __future__ import annotations

from collections.abc import Sequence

from ...contract.cover import Basis, Cover
from ...contract.records import Case
from ...record.recorder import NeedsData
from ...sizes import SizeSet, union
from ..grid.ledger import GridLedger
from ..grid_pattern import Prober, chart
from ..pattern import UNKNOWN, Probe
from .grid_values import has_lookups, has_tables


def cover_by_probing(ledger: GridLedger, line: Sequence[Cover], fakeable: bool) -> None:
    """`line` has the covers at the example's lengths. If `fakeable`, large points run on fake tensors."""
    runner, policy = ledger.runner, ledger.policy
    reference = runner.line.cover(runner.reference)
    runs = _Runs(ledger, fakeable and not has_lookups(reference, counted_too=True))  # fakes run off no table
    budgets = policy.probe_cost, policy.every_size_cost
    prober = Prober(ledger.grid, runs.probe, runs.cost_at, *budgets, has_tables(reference), policy, runner.clock)
    for number, points in chart(prober, ledger.left & runner.runnable, _batch_classes(ledger, line)).items():
        cover = runs.covers[number]
        ledger.enter(cover, points, cover.basis if points == cover.sizes else Basis.INFERRED)


def _batch_classes(ledger: GridLedger, line: Sequence[Cover]) -> list[SizeSet]:
    """One row, the sizes that fail alike at the example's lengths, and the rest."""
    failing: dict[object, SizeSet] = {}
    for cover in line:
        if cover.failure and cover.case == Case(cover.size):
            failing[cover.failure.location] = cover.sizes | failing.get(cover.failure.location, ())
    classes = [SizeSet([1]), *(sizes.above(1) for sizes in failing.values())]
    classes = [sizes for sizes in classes if sizes]
    last = ledger.policy.most_batch_classes - 2
    return [ledger.grid.axes[0].sizes - union(classes), *classes[:last], union(classes[last:])]


class _Runs:
    def __init__(self, ledger: GridLedger, fakeable: bool) -> None:
        self.runner, self.policy, self.fakeable = ledger.runner, ledger.policy, fakeable
        self.covers: dict[int, Cover] = {}

    def cost_at(self, number: int) -> float:
        if self.is_faked(number):
            return self.policy.fake_cost(len(self.runner.reference.calls))
        return self.runner.cost_at(number)

    def is_faked(self, number: int) -> bool:
        return self.fakeable and number not in self.runner.real and not self.runner.can_afford(number)

    def probe(self, number: int) -> Probe:
        cover = self.run(number)
        if cover is None:
            return Probe(UNKNOWN, 0.0)
        self.covers[number] = cover
        # With no module in it, since each level of a U-Net fails on the same line, and at lengths of its own.
        return Probe(cover.symptom and (cover.symptom.kind, cover.symptom.location), cover.trace.cost)

    def run(self, number: int) -> Cover | None:
        if self.is_faked(number):
            try:
                return self.runner.run_without_data(number)
            except NeedsData:
                self.fakeable = False
        return self.runner.run_if_it_fits(number)
