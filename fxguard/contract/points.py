"""Sets of points. A point is one size for the batch and for each other axis, and is named by a plain `Case`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..core import formula
from ..grid import BATCH_AXIS, Axis, Grid, Point
from ..sizes import LARGEST, SizeSet
from .records import Case

#: The grid whose only axis is the batch. It has every size, so the number of a point is its batch size.
BATCH_GRID = Grid((Axis(BATCH_AXIS, SizeSet(range(1, LARGEST + 1)), example=0),))


@dataclass(frozen=True, eq=False)
class Points:
    """Some points of one grid. The set operators refuse to mix two grids, unless one of the sets is empty.

    The engine counts in these. Rules and reports are given the `numbers`, which on `BATCH_GRID` are batch sizes.
    """

    grid: Grid
    numbers: SizeSet

    @staticmethod
    def of_sizes(sizes: Iterable[int]) -> Points:
        """Return these batch sizes as points of `BATCH_GRID`."""
        return Points(BATCH_GRID, SizeSet(sizes))

    @staticmethod
    def all_of(grid: Grid) -> Points:
        return Points(grid, grid.everything)

    @property
    def has_other_axes(self) -> bool:
        return self.grid is not BATCH_GRID

    @property
    def none(self) -> Points:
        """The empty set on the same grid."""
        return Points(self.grid, SizeSet())

    @property
    def sizes(self) -> SizeSet:
        """The batch sizes among these points."""
        return self.sizes_on(BATCH_AXIS)

    def sizes_on(self, axis: str) -> SizeSet:
        return self.grid.sizes_on(axis, self.numbers) if self.has_other_axes else self.numbers

    @property
    def first(self) -> Case:
        """The point with the smallest batch, and then the shortest lengths. The set must not be empty."""
        return case_at(self.grid, self.numbers.first)

    @property
    def last(self) -> Case:
        return case_at(self.grid, self.numbers.last)

    def nearest(self, target: Point) -> Case:
        """Return the point that is closest to `target` on its first axis, then on its second, and so on."""
        return case_at(self.grid, self.grid.number(self.grid.nearest(self.numbers, target)))

    def far_ends(self) -> list[Case]:
        """For each axis besides the batch, return the first point that has the longest length on it."""
        return [case_at(self.grid, number) for number in self.grid.far_ends(self.numbers)] if self else []

    def among(self, cases: Iterable[Case]) -> Points:
        """Return those of the points at which one of these cases runs."""
        numbers = (number_of(self.grid, case) for case in cases)
        return Points(self.grid, self.numbers & filter(None, numbers))

    def with_sizes(self, sizes: Iterable[int]) -> Points:
        """Return those of the points that have one of these batch sizes."""
        return Points(self.grid, self.numbers & (self.grid.box({BATCH_AXIS: sizes}) if self.has_other_axes else sizes))

    def at_every_batch_size(self) -> Points:
        """Return every point of the grid that has the same lengths as one of these."""
        return Points(self.grid, self.grid.points(self.grid.mask(self.numbers).any(0, keepdims=True)))

    def where(self, condition: Callable[[Mapping[Any, Any]], Any]) -> Points:
        """Return those of the points at which a condition holds. It is given an array for the symbol of each axis."""
        holds = condition(self._coordinates)
        if not np.ndim(holds):
            return self if holds else self.none
        if self.has_other_axes:
            return Points(self.grid, self.numbers & self.grid.points(holds))
        return Points.of_sizes(self._coordinates[formula.BATCH][holds])

    def satisfying(self, guard: Any, symbols: Mapping[Any, Any]) -> Points:
        """Return those of the points at which a sympy condition holds. `symbols` has an axis's for each of its own."""
        if not self:
            return self
        if not self.has_other_axes and formula.holds_throughout(guard, next(iter(symbols)), self.numbers):
            return self
        return self.where(lambda at: formula.evaluate(guard, {theirs: at[ours] for theirs, ours in symbols.items()}))

    def largest(self, length: Any) -> int:
        """Return the most that a sympy formula in the axes comes to at any of the points."""
        values = formula.evaluate(length, self._coordinates)
        if self.has_other_axes:
            values = np.broadcast_to(values, self.grid.shape)[self.grid.mask(self.numbers)]
        return int(np.max(values))

    @cached_property
    def _coordinates(self) -> dict[Any, Any]:
        """Each axis's sizes by its symbol. With several axes the arrays span the whole grid."""
        return formula.by_symbol(self.grid.coordinates if self.has_other_axes else {BATCH_AXIS: self.numbers.array()})

    def __and__(self, other: Points) -> Points:
        return Points(self._shared_grid(other), self.numbers & other.numbers)

    def __or__(self, other: Points) -> Points:
        return Points(self._shared_grid(other), self.numbers | other.numbers)

    def __sub__(self, other: Points) -> Points:
        return Points(self._shared_grid(other), self.numbers - other.numbers)

    def _shared_grid(self, other: Points) -> Grid:
        if self and other and self.grid != other.grid:
            raise ValueError(
                f"points of a grid of {self.grid.shape} were mixed with those of one of {other.grid.shape}"
            )
        is_blank = not self and (bool(other) or not self.has_other_axes)
        return other.grid if is_blank else self.grid

    def __contains__(self, case: Case) -> bool:
        return number_of(self.grid, case) in self.numbers

    def __iter__(self) -> Iterator[Case]:
        return (case_at(self.grid, number) for number in self.numbers)

    def __len__(self) -> int:
        return len(self.numbers)

    def __bool__(self) -> bool:
        return bool(self.numbers)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Points) and self.numbers == other.numbers and (not self or self.grid == other.grid)

    def __hash__(self) -> int:
        return hash(self.numbers)

    def __repr__(self) -> str:
        if not self:
            return "no point"
        if self.has_other_axes:
            return "1 point" if len(self) == 1 else f"{len(self):,} points"
        return f"batch {self.numbers}"


NO_POINTS = Points.of_sizes(())


def union_of(sets: Iterable[Points]) -> Points:
    result = NO_POINTS
    for points in sets:
        result |= points
    return result


def case_at(grid: Grid, number: int) -> Case:
    """Return the plain case at one of a grid's points."""
    if grid is BATCH_GRID:
        return Case(number)
    lengths = grid.point(number)
    size = lengths.pop(BATCH_AXIS)
    return Case(size, lengths=() if lengths == grid.example_lengths else tuple(lengths.items()))


def point_of(grid: Grid, case: Case) -> dict[str, int]:
    """Return the size that each axis has in a case, whether or not that is one of the grid's."""
    return {BATCH_AXIS: case.size, **grid.example_lengths, **dict(case.lengths)}


def number_of(grid: Grid, case: Case) -> int:
    """Return the number of a case's point, or 0 if it lies outside the grid."""
    if grid is BATCH_GRID:
        return 0 if case.lengths else case.size
    return grid.number(point_of(grid, case))
