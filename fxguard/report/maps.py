"""Two axes as a map for the page. With more axes there is one for each pair, at one size of each other axis."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..grid import BATCH_AXIS, Axis, Grid
from ..sizes import Mask, SizeSet, union
from .cells import Fill, Side, fills, runs
from .model import Regions, Results

_MOST_BATCH_ROWS, _MOST_ROWS, _MOST_COLUMNS = 20, 100, 640
_SINGLE = 8  # the smallest sizes get a row or a column each, since most faults lie there
_ROW_TICKS, _COLUMN_TICKS = 6, 7


@dataclass(frozen=True)
class Patch:
    """Neighbouring cells that look alike."""

    x: int
    y: int
    width: int
    height: int
    state: str
    title: str


@dataclass(frozen=True)
class Map:
    title: str
    rows: Side  # drawn from the bottom up
    columns: Side
    patches: list[Patch]

    @property
    def row_ticks(self) -> list[tuple[float, str]]:
        return self.rows.ticks(_ROW_TICKS)

    @property
    def column_ticks(self) -> list[tuple[float, str]]:
        return self.columns.ticks(_COLUMN_TICKS)


def maps(report: Results) -> Iterator[Map]:
    if report.regions is None:
        return
    grid = report.regions.checked.grid
    # A map through the example would miss a fault that lies in a corner.
    telling = report.regions.failing.points - report.regions.remaining.points
    centre = grid.nearest(telling or _corners(report.regions) or grid.everything, grid.example_point)
    for down, across in itertools.combinations(grid.axes, 2):
        fixed = {name: size for name, size in centre.items() if name not in (down.name, across.name)}
        where = "".join(f", at {name} {size}" for name, size in fixed.items())
        rows = _side(down, _MOST_BATCH_ROWS if down.name == BATCH_AXIS else _MOST_ROWS)
        columns = _side(across, _MOST_COLUMNS)
        for when, layers in _layers(report, report.regions).items():
            patches = [
                patch
                for state, points in layers.items()
                for patch in _patches(state, _plane(grid, points, fixed), rows, columns)
            ]
            yield Map(f"{when}{down.name} against {across.name}{where}", rows, columns, patches)


def _side(axis: Axis, most: int) -> Side:
    return Side.of(axis.name, axis.sizes, most, _SINGLE, most - _SINGLE)


def _corners(regions: Regions) -> SizeSet:
    """The failing points that no one size accounts for."""
    grid, points = regions.checked.grid, regions.failing.points
    working = regions.checked.points - points
    return points & grid.box({name: grid.sizes_on(name, working) for name in grid.names})


def _layers(report: Results, regions: Regions) -> dict[str, dict[str, SizeSet]]:
    """For each map, its states in the order in which they are drawn."""
    warnings = [finding for finding in report.findings if finding.severity == "warning"]

    def layers(failing: SizeSet, is_after: bool) -> dict[str, SizeSet]:
        return {
            "unchecked": regions.checked.grid.everything - regions.checked.points,
            "warning": union(f.region.points for f in warnings if f.region and not (is_after and f.fixed)),
            "accepted": regions.accepted.points if regions.accepted else SizeSet(),
            "undecided": regions.undecided.points,
            "repaired": regions.failing.points - failing,
            "fails": failing,
        }

    before = layers(regions.failing.points, is_after=False)
    if not report.transformed:
        return {"Map of ": before}
    return {"Before: ": before, "After: ": layers(regions.remaining.points, is_after=True)}


def _plane(grid: Grid, points: SizeSet, fixed: dict[str, int]) -> Mask:
    index = [axis.position(fixed[axis.name]) if axis.name in fixed else slice(None) for axis in grid.axes]
    return grid.mask(points)[tuple(index)]


def _patches(state: str, plane: Mask, rows: Side, columns: Side) -> Iterator[Patch]:
    counts = np.add.reduceat(np.add.reduceat(plane, rows.edges[:-1], 0, int), columns.edges[:-1], 1)
    totals = np.outer(np.diff(rows.edges), np.diff(columns.edges))
    for row, top, bottom in runs(map(tuple, fills(counts, totals).tolist())):
        for fill, left, right in runs(row):
            if fill != Fill.NONE:
                style, label = (state, state) if fill == Fill.ALL else (f"{state} some", f"{state} in part")
                title = f"{label}: {rows.extent(top, bottom)}, {columns.extent(left, right)}"
                yield Patch(left, len(rows) - bottom, right - left, bottom - top, style, title)
