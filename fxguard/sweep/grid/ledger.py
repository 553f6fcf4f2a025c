"""What a sweep of the grid has settled so far."""

from __future__ import annotations

from dataclasses import replace

from ...contract.cover import Basis, Cover
from ...contract.records import Trace
from ...sizes import SizeSet
from .runner import PointRunner


class GridLedger:
    def __init__(self, runner: PointRunner, points: SizeSet) -> None:
        self.runner, self.grid, self.policy = runner, runner.grid, runner.policy
        self.left = points
        self.by_trace: dict[Trace, Cover] = {}
        self.inferred = SizeSet()
        self.spot_budget = float(self.policy.spot_cost)

    def enter(self, cover: Cover, points: SizeSet, basis: Basis) -> None:
        """Let a run speak for those of these points that no other does yet."""
        points &= self.left
        self.left -= points
        if basis is Basis.INFERRED:
            self.inferred |= points - cover.sizes
        if known := self.by_trace.get(cover.trace):
            points |= known.sizes
            basis = max(basis, known.basis, key=lambda each: each.value)  # the weaker
        if points:
            self.by_trace[cover.trace] = replace(cover, sizes=points, basis=basis)

    def enter_alone(self, cover: Cover) -> None:
        self.enter(cover, cover.sizes, cover.basis)
