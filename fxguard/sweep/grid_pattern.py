"""Probe lines and corners of a region, and let each probe speak for the points that are taken to be like it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..core.clock import Clock, OutOfTime
from ..core.policy import Policy
from ..grid import BATCH_AXIS, Grid
from ..sizes import Array, SizeSet
from .pattern import UNKNOWN, Effort, Label, Pattern, Probe, find_pattern

_NOBODY = 0  # in place of the number of a probe
_LINES = 4  # about so many share the cost of running every point
_ALWAYS_TESTED = 2  # batch sizes; the others only where that is cheap
_SECOND_CHANCE = 3  # where the lines are misleading, running every point is worth so many times the usual cost


@dataclass
class Prober:
    """One way to try a point, with how far to go."""

    grid: Grid
    try_point: Callable[[int], Probe]
    cost_at: Callable[[int], float]
    probe_cost: float  # see Effort
    every_point_cost: float
    must_reach_the_end: bool  # a table ends somewhere, however well the shorter lengths went
    policy: Policy
    clock: Clock
    probes: dict[int, Probe] = field(default_factory=dict)

    def probe(self, number: int) -> Probe:
        if number not in self.probes:
            self.probes[number] = self.try_point(number)
        return self.probes[number]

    def label(self, number: int) -> Label:
        return self.probes[number].label if number != _NOBODY else UNKNOWN


def chart(prober: Prober, points: SizeSet, batch_classes: Sequence[SizeSet]) -> dict[int, SizeSet]:
    """For each probe, the points that it speaks for. The sizes in one of `batch_classes` are expected to be alike."""
    speakers = np.full(prober.grid.shape, _NOBODY, np.int32)
    with contextlib.suppress(OutOfTime):
        if not _probe_all(prober, points, prober.every_point_cost):
            for sizes in batch_classes:
                if part := points & prober.grid.box({BATCH_AXIS: sizes}):
                    speakers = np.where(prober.grid.mask(part), _speakers(prober, part), speakers)
    for number in prober.probes:
        speakers.flat[number - 1] = number
    numbers = points.array()
    chosen = speakers.ravel()[numbers - 1]
    order = np.argsort(chosen, kind="stable")
    speaking, starts = np.unique(chosen[order], return_index=True)
    groups = zip(speaking.tolist(), np.split(numbers[order], starts[1:]), strict=True)
    return {speaker: SizeSet(group) for speaker, group in groups if prober.label(speaker) != UNKNOWN}


def _probe_all(prober: Prober, points: SizeSet, budget: float) -> bool:
    """Returns False if that costs too much, which may show only on the way."""
    grid, count = prober.grid, len(points)
    middle = {name: int(grid.sizes_on(name, points).array().mean()) for name in grid.names}
    if count > prober.policy.most_probes or count * prober.cost_at(grid.number(grid.nearest(points, middle))) > budget:
        return False
    for number in points:
        prober.clock.require()
        budget -= prober.probe(number).cost / _SECOND_CHANCE
        if budget < 0:
            return False
    return True


def _speakers(prober: Prober, part: SizeSet) -> Array:
    """A point fails if its length on some axis does. Other probes must bear that out, or nothing is inferred."""
    grid = prober.grid
    speakers = np.full((1,) * len(grid.shape), _NOBODY)
    rank = np.full(speakers.shape, -1)
    edges: list[int] = []
    for name in grid.names[1:]:
        line = _Line(prober, part, name)
        along = line.speakers()
        ranks = np.array([_rank(prober.label(number)) for number in along.tolist()])
        along, ranks = (each.reshape(grid.coordinates[name].shape) for each in (along, ranks))
        speakers, rank = np.where(ranks > rank, along, speakers), np.maximum(ranks, rank)
        edges += line.edges()
    speakers = np.broadcast_to(speakers, grid.shape)
    for number in _tests(prober, part, edges):
        prober.clock.require()
        labels = prober.probe(number).label, prober.label(int(speakers.flat[number - 1]))
        if UNKNOWN not in labels and labels.count(None) == 1:
            _probe_all(prober, part, _SECOND_CHANCE * prober.every_point_cost)
            return np.array(_NOBODY)
    return speakers


def _rank(label: Label) -> int:
    """Of two lines through a point, the one with the higher rank speaks for it."""
    return 0 if label is None else 1 if label == UNKNOWN else 2


class _Line:
    """For each length on one axis, the point of the region that has the smallest batch and the most usual others."""

    def __init__(self, prober: Prober, part: SizeSet, name: str) -> None:
        self.prober, self.grid, self.part, self.name = prober, prober.grid, part, name
        self.sizes = self.grid.sizes_on(name, part)
        self.numbers: dict[int, int] = {}  # of the probes, by their lengths

    def probe(self, length: int) -> Probe:
        if length not in self.sizes:
            length = self.sizes.above(length).first or self.sizes.last
        if length not in self.numbers:
            others = {BATCH_AXIS: 1, **self.grid.example_lengths}
            del others[self.name]
            number = self.grid.number(self.grid.nearest(self.part, {self.name: length, **others}))
            self.prober.probe(number)  # first, since the clock may stop it
            self.numbers[length] = number
        return self.prober.probe(self.numbers[length])

    def pattern(self) -> Pattern:
        prober, usual, last = self.prober, self.grid.axis(self.name).example, self.sizes.last
        shown_at = last if prober.must_reach_the_end else max(prober.policy.shown_at, self.sizes.first + 1, usual)
        effort = Effort(last, shown_at, prober.probe_cost, prober.every_point_cost / _LINES)
        hints = [self.sizes.first, usual, 2 * usual]
        return find_pattern(self.sizes, self.probe, effort, prober.policy, prober.clock, hints)

    def speakers(self) -> Array:
        """For each size of the axis, the nearest probe that has the label which the pattern gives it."""
        pattern, lengths = self.pattern(), self.grid.coordinates[self.name].ravel()
        found = np.full(lengths.shape, _NOBODY)
        labels = {length: self.prober.label(number) for length, number in sorted(self.numbers.items())}
        for outcome in set(labels.values()) - {UNKNOWN}:
            alike = [length for length, label in labels.items() if label == outcome]
            # One is a special case, so it speaks for others only where nothing else can.
            probed = np.array([length for length in alike if length > 1] or alike)
            nearest = np.searchsorted((probed[1:] + probed[:-1]) / 2, lengths)
            numbers = np.array([self.numbers[length] for length in probed.tolist()])
            found = np.where(pattern.matches(lengths, lambda label: label == outcome), numbers[nearest], found)
        found[np.searchsorted(lengths, list(self.numbers)).astype(int)] = list(self.numbers.values())
        return found

    def edges(self) -> list[int]:
        """The probes on both sides of the first boundaries."""
        pairs = itertools.pairwise(number for _, number in sorted(self.numbers.items()))
        changes = [pair for pair in pairs if len(set(map(self.prober.label, pair))) > 1]
        return [number for pair in changes[: self.prober.policy.exact_boundaries] for number in pair]


def _tests(prober: Prober, part: SizeSet, edges: Sequence[int]) -> Iterator[int]:
    """The corners, a point in the middle, and the boundaries, each at several batch sizes as far as it is cheap."""
    grid = prober.grid
    batches, *lengths = (grid.sizes_on(name, part) for name in grid.names)
    places = [*itertools.product(*((sizes.first, sizes.last) for sizes in lengths))]
    places.append(tuple((sizes.first + sizes.last) // 2 | 1 for sizes in lengths))
    places += [tuple(grid.point(number).values())[1:] for number in edges]
    # A view of batch times length into groups works at a batch that the group divides, whatever the length.
    sizes = dict.fromkeys((*batches.array()[: prober.policy.spots_on_an_axis].tolist(), batches.last))
    for place, (turn, size) in itertools.product(dict.fromkeys(places), enumerate(sizes)):
        target = dict(zip(grid.names[1:], place, strict=True))
        number = grid.number(grid.nearest(part, {**target, BATCH_AXIS: size}))
        share = 1 if turn < _ALWAYS_TESTED else prober.policy.cheap_share
        if prober.cost_at(number) <= max(share * prober.probe_cost, prober.policy.trifling_cost):
            yield number
