"""Probe a region of a grid along each axis, and let each probe represent the points that are taken to be like it.

The guess is that a point fails if its length on some one axis does. So each axis is searched for a pattern, with the
other axes held still. Probes at the corners and at other batch sizes must then bear the guess out.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from ..contract.points import Points, case_at, number_of, point_of
from ..contract.records import Case
from ..core.clock import Clock, OutOfTime
from ..core.policy import Policy
from ..grid import BATCH_AXIS, Grid
from ..sizes import Array, SizeSet
from .pattern import UNKNOWN, Effort, Label, Pattern, Probe, find_pattern

_NO_PROBE = 0  # in an array of representatives, which otherwise holds the numbers of probed points
_SEARCHES = 4  # about so many searches along an axis share the cost of running every point
_ALWAYS_TESTED = 2  # batch sizes; the others only where that is cheap
_SECOND_CHANCE = 3  # where the axes are misleading, running every point is worth so many times the usual cost


@dataclass
class GridProber:
    """One way to try a point, with how far to go. It tries each point once."""

    try_point: Callable[[Case], Probe]
    cost_at: Callable[[Case], float]
    probe_cost: float  # see Effort
    every_point_cost: float
    must_reach_the_end: bool  # a table ends somewhere, however well the shorter lengths went
    policy: Policy
    clock: Clock
    probes: dict[Case, Probe] = field(default_factory=dict)

    def probe(self, case: Case) -> Probe:
        if case not in self.probes:
            self.probes[case] = self.try_point(case)
        return self.probes[case]

    def label(self, grid: Grid, number: int) -> Label:
        """Return the label of an entry in an array of representatives."""
        return UNKNOWN if number == _NO_PROBE else self.probes[case_at(grid, number)].label


def chart(prober: GridProber, points: Points, batch_classes: Sequence[SizeSet]) -> dict[Case, Points]:
    """Return the points that each probe represents. The sizes in one of `batch_classes` are expected to be alike."""
    grid = points.grid
    representatives = np.full(grid.shape, _NO_PROBE, np.int32)
    with contextlib.suppress(OutOfTime):
        if not _probe_all(prober, points, prober.every_point_cost):
            for part in filter(None, map(points.with_sizes, batch_classes)):
                representatives = np.where(grid.mask(part.numbers), _representatives(prober, part), representatives)
    for case in prober.probes:
        representatives.flat[number_of(grid, case) - 1] = number_of(grid, case)
    groups = _grouped(points.numbers.array(), representatives.ravel())
    return {
        case_at(grid, probe): Points(grid, alike) for probe, alike in groups if prober.label(grid, probe) != UNKNOWN
    }


def _grouped(numbers: Array, representatives: NDArray[np.int32]) -> Iterator[tuple[int, SizeSet]]:
    """Yield each representative with the numbers of its points."""
    chosen = representatives[numbers - 1]
    order = np.argsort(chosen, kind="stable")
    distinct, starts = np.unique(chosen[order], return_index=True)
    return zip(distinct.tolist(), map(SizeSet, np.split(numbers[order], starts[1:])), strict=True)


def _probe_all(prober: GridProber, points: Points, budget: float) -> bool:
    """Probe every point. Returns False if that costs too much, which may show only on the way."""
    middle = {axis: int(points.sizes_on(axis).array().mean()) for axis in points.grid.names}
    if len(points) > prober.policy.most_probes or len(points) * prober.cost_at(points.nearest(middle)) > budget:
        return False
    for case in points:
        prober.clock.require()
        budget -= prober.probe(case).cost / _SECOND_CHANCE
        if budget < 0:
            return False
    return True


def _representatives(prober: GridProber, part: Points) -> Array:
    """Return an array over the grid with the probe for each point of `part`, or with none if a test refutes them."""
    grid = part.grid
    chosen = np.full((1,) * len(grid.shape), _NO_PROBE)
    best_rank = np.full(chosen.shape, -1)
    edges: list[Case] = []
    for axis in grid.names[1:]:
        search = _AxisSearch(prober, part, axis)
        along = search.representatives()
        by_probe = {number: _rank(prober.label(grid, number)) for number in set(along.tolist())}
        ranks = np.array([by_probe[number] for number in along.tolist()])
        along, ranks = (each.reshape(grid.coordinates[axis].shape) for each in (along, ranks))
        chosen, best_rank = np.where(ranks > best_rank, along, chosen), np.maximum(ranks, best_rank)
        edges += search.edges()
    chosen = np.broadcast_to(chosen, grid.shape)
    for case in _tests(prober, part, edges):
        prober.clock.require()
        labels = prober.probe(case).label, prober.label(grid, int(chosen.flat[number_of(grid, case) - 1]))
        if UNKNOWN not in labels and labels.count(None) == 1:
            _probe_all(prober, part, _SECOND_CHANCE * prober.every_point_cost)
            return np.array(_NO_PROBE)
    return chosen


def _rank(label: Label) -> int:
    """Return how much a label counts.

    Of the probes for a point's lengths on two axes, the one with the higher rank represents it.
    """
    if label is None:
        return 0
    return 1 if label == UNKNOWN else 2


class _AxisSearch:
    """Searches one axis. Each length is probed at the region's smallest batch, with the other axes as usual."""

    def __init__(self, prober: GridProber, part: Points, axis: str) -> None:
        self.prober, self.grid, self.part, self.axis = prober, part.grid, part, axis
        self.lengths = part.sizes_on(axis)
        self.probed: dict[int, Case] = {}  # by their lengths

    def _probe(self, length: int) -> Probe:
        if length not in self.lengths:
            length = self.lengths.above(length).first or self.lengths.last
        if length not in self.probed:
            others = {BATCH_AXIS: 1, **self.grid.example_lengths}
            del others[self.axis]
            case = self.part.nearest({self.axis: length, **others})
            self.prober.probe(case)  # first, since the clock may stop it
            self.probed[length] = case
        return self.prober.probe(self.probed[length])

    def _pattern(self) -> Pattern:
        prober, usual, last = self.prober, self.grid.axis(self.axis).example, self.lengths.last
        shown_at = last if prober.must_reach_the_end else max(prober.policy.shown_at, self.lengths.first + 1, usual)
        effort = Effort(last, shown_at, prober.probe_cost, prober.every_point_cost / _SEARCHES)
        hints = [self.lengths.first, usual, 2 * usual]
        return find_pattern(self.lengths, self._probe, effort, prober.policy, prober.clock, hints)

    def representatives(self) -> Array:
        """Return, for each length of the axis, the nearest probe that has the label which the pattern gives it."""
        pattern, lengths = self._pattern(), self.grid.coordinates[self.axis].ravel()
        found = np.full(lengths.shape, _NO_PROBE)
        numbers = {length: number_of(self.grid, case) for length, case in sorted(self.probed.items())}
        labels = {length: self.prober.probe(self.probed[length]).label for length in numbers}
        for outcome in set(labels.values()) - {UNKNOWN}:
            alike = [length for length, label in labels.items() if label == outcome]
            # A length of one is a special case, so it represents others only where nothing else can.
            probed = np.array([length for length in alike if length > 1] or alike)
            nearest = np.searchsorted((probed[1:] + probed[:-1]) / 2, lengths)
            candidates = np.array([numbers[length] for length in probed.tolist()])
            found = np.where(pattern.matches(lengths, lambda label: label == outcome), candidates[nearest], found)
        found[np.searchsorted(lengths, list(numbers)).astype(int)] = list(numbers.values())
        return found

    def edges(self) -> list[Case]:
        """Return the probes on both sides of the first lengths at which the outcome changes."""
        pairs = itertools.pairwise(case for _, case in sorted(self.probed.items()))
        changes = [(a, b) for a, b in pairs if self.prober.probe(a).label != self.prober.probe(b).label]
        return [case for pair in changes[: self.prober.policy.exact_boundaries] for case in pair]


def _tests(prober: GridProber, part: Points, edges: Sequence[Case]) -> Iterator[Case]:
    """Yield the corners, a point in the middle, and the edges, each at several batch sizes as far as that is cheap."""
    grid, policy = part.grid, prober.policy
    batches, *lengths = map(part.sizes_on, grid.names)
    places = [*itertools.product(*((sizes.first, sizes.last) for sizes in lengths))]
    places.append(tuple((sizes.first + sizes.last) // 2 | 1 for sizes in lengths))
    places += [tuple(point_of(grid, case).values())[1:] for case in edges]
    # A view of batch times length into groups works at a batch that the group divides, whatever the length.
    sizes = dict.fromkeys((*batches.array()[: policy.spots_on_an_axis].tolist(), batches.last))
    for place, (turn, size) in itertools.product(dict.fromkeys(places), enumerate(sizes)):
        case = part.nearest({**dict(zip(grid.names[1:], place, strict=True)), BATCH_AXIS: size})
        share = 1 if turn < _ALWAYS_TESTED else policy.cheap_share
        if prober.cost_at(case) <= max(share * prober.probe_cost, policy.trifling_cost):
            yield case
