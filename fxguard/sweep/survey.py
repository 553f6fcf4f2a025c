"""Probe size by size, likeliest first, and infer the rest from a pattern that has predicted fresh probes."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field

import numpy as np

from ..sizes import Array, SizeSet

#: None where the size works; otherwise anything that tells one failure from another.
Label = Hashable
UNKNOWN = "unknown"

_LIKELY = (1, 2, 3, 4, 5, 7, 8, 9, 13, *(2**k + d for k in range(4, 25) for d in (0, 1)))
_IF_CHEAP = (6, 10, 11, 12, 15, 20, 21, 24, 31, 48, 63, 96, 100, 117, 127, 255, 1000)


@dataclass
class Clock:
    """The seconds left for size-by-size runs."""

    left: float


@dataclass(frozen=True)
class Effort:
    """How far a survey goes."""

    largest: int  # never probe above this
    enough: int  # a pattern seen this far may be extended to larger sizes
    per_probe: float  # past `enough`, stop climbing at probes that take this many seconds
    exhaustive: float  # run every size if that takes no more than this many seconds


@dataclass
class Pattern:
    """Labels at the probed sizes, and what they imply for the others."""

    probes: dict[int, Label] = field(default_factory=dict)
    start: int = 0  # above this size the labels repeat as in `cycle`, which is indexed by remainder
    cycle: tuple[Label, ...] = ()
    confirmed: bool = False
    open_ended: bool = False

    def matches(self, sizes: Array, wanted: Callable[[Label], bool]) -> Array:
        """For each size, whether its label is a wanted one. The label is UNKNOWN where nothing can be said."""
        if not self.probes:
            return np.full(sizes.shape, wanted(UNKNOWN))
        points = np.array(sorted(self.probes))
        labels = [self.probes[n] for n in points.tolist()]
        between = [UNKNOWN, *(a if a == b else UNKNOWN for a, b in itertools.pairwise(labels)), labels[-1]]
        at = np.searchsorted(points, sizes)
        result = np.array([wanted(label) for label in between])[at]
        if self.cycle:
            result = np.where(
                sizes > self.start, np.array(list(map(wanted, self.cycle)))[sizes % len(self.cycle)], result
            )
        result = np.where(self.confirmed & (self.open_ended | (at < len(points))), result, wanted(UNKNOWN))
        at = np.minimum(at, len(points) - 1)
        return np.where(points[at] == sizes, np.array(list(map(wanted, labels)))[at], result)

    def labelled(self, label: Label, sizes: SizeSet) -> SizeSet:
        values = sizes.array()
        return SizeSet(values[self.matches(values, lambda other: other == label)])


def survey(
    sizes: SizeSet, probe: Callable[[int], tuple[Label, float]], clock: Clock, effort: Effort, hints: Iterable[int] = ()
) -> Pattern:
    """`probe` returns a size's label and the seconds to charge for it. `hints` are sizes that may be boundaries."""
    return _Survey(sizes, probe, clock, effort).run(hints)


class _Survey:
    def __init__(
        self, sizes: SizeSet, probe: Callable[[int], tuple[Label, float]], clock: Clock, effort: Effort
    ) -> None:
        self.sizes, self.probe, self.clock, self.effort = sizes, probe, clock, effort
        self.probes: dict[int, Label] = {}
        self.seconds: dict[int, float] = {}

    def run(self, hints: Iterable[int]) -> Pattern:
        top = min(self.sizes.last, self.effort.largest)
        if len(self.sizes) <= 8:
            for size in self.sizes.up_to(top):
                self.take(size)
        climbed = self.rest_fits(run=False) == 0 or self.climb(top, hints)
        if self.rest_fits(run=True) == 0 or not self.probes:
            return Pattern(self.probes)
        for _ in range(6):
            pattern = self.fit()
            if pattern is None:
                break
            trial = self.fresh_sizes(pattern)
            expected = {n: _label(pattern, n) for n in trial}
            if not all(map(self.take, trial)):
                break
            if all(self.probes[n] == label for n, label in expected.items()):
                pattern.probes, pattern.open_ended = self.probes, climbed or bool(pattern.cycle)
                return pattern
        for size in itertools.islice(self.sizes.up_to(top), 4096):  # no pattern: decide what time allows
            if not self.take(size):
                break
        return Pattern(self.probes)

    def cost(self, size: int) -> float:
        """Seconds that a probe is expected to take."""
        if not self.seconds:
            return 0.0
        top = max(self.seconds)
        floor = min(self.seconds.values())
        return floor + (self.seconds[top] - floor * (len(self.seconds) > 3)) * size / top

    def take(self, size: int) -> bool:
        if size not in self.probes:
            if self.clock.left <= 0 or self.cost(size) > 1.5 * self.clock.left:
                return False
            self.probes[size], self.seconds[size] = self.probe(size)
            self.clock.left -= self.seconds[size]
        return True

    def climb(self, top: int, hints: Iterable[int]) -> bool:
        """Probe the likely sizes. Returns whether that went far enough to speak for larger ones."""
        main = {*_LIKELY, *(n + d for n in hints for d in (0, 1)), top}
        for size in sorted(n for n in {*main, *_IF_CHEAP} if 0 < n <= top):
            if size not in main and self.cost(size) > self.effort.per_probe / 10:
                continue
            far_enough = max(self.probes, default=0) >= self.effort.enough
            if (far_enough and self.cost(size) > self.effort.per_probe) or not self.take(size):
                return far_enough
        return top >= min(self.effort.enough, 8)

    def rest_fits(self, run: bool) -> int:
        """Run all other sizes if there is time for it. Returns how many are left."""
        rest = self.sizes - self.probes
        if run and rest and rest.last <= self.effort.largest and len(rest) <= 4096:
            middle = int(rest.array().mean())
            if len(rest) * self.cost(middle) <= min(0.8 * self.clock.left, self.effort.exhaustive):
                for size in rest:
                    self.take(size)
        return len(self.sizes - self.probes)

    def changes(self) -> list[tuple[int, int]]:
        points = sorted(self.probes)
        return [(a, b) for a, b in itertools.pairwise(points) if self.probes[a] != self.probes[b] and b > 2]

    def fit(self) -> Pattern | None:
        """Find the first boundaries exactly, then the simplest pattern that agrees with every probe."""
        while gap := next(((a, b) for a, b in self.changes()[:3] if b - a > 1), None):
            if not self.take(sum(gap) // 2):
                return None
        top = min(self.sizes.last, self.effort.largest)
        for edge, _ in self.changes()[:1]:  # the last good size is often a step
            for size in (2 * edge, 2 * edge + 1, 3 * edge):
                if size <= top:
                    self.take(size)
        changes = self.changes()
        if len(changes) > 2:
            for period in sorted({*range(2, 17), *(n - d for n in self.probes for d in (0, 1) if n > 16)}):
                for start in (0, 1, *(a for a, _ in changes[:3])):
                    if cycle := _cycle({n: label for n, label in self.probes.items() if n > start}, period):
                        return Pattern(dict(self.probes), start, cycle, confirmed=True, open_ended=True)
        while gap := next(((a, b) for a, b in self.changes() if b - a > 1), None):
            if len(self.changes()) > 8 or not self.take(sum(gap) // 2):
                return None
        return Pattern(dict(self.probes), confirmed=True, open_ended=True)

    def fresh_sizes(self, pattern: Pattern) -> list[int]:
        """Unprobed sizes that would expose the pattern if it were wrong."""
        points = sorted(self.probes)
        gaps = [(a + b) // 2 | 1 for a, b in itertools.pairwise(points) if b - a > 2]
        fresh = gaps[:: max(len(gaps) // 3, 1)][:3] + gaps[-1:] * (self.cost(points[-1]) < self.effort.per_probe / 2)
        if pattern.cycle:
            period, top = len(pattern.cycle), min(self.sizes.last, self.effort.largest)
            rare = Counter(pattern.cycle).most_common()[-1][0]
            first = pattern.start + 1 + (pattern.cycle.index(rare) - pattern.start - 1) % period
            fresh += [first - period] * (first > period)  # the cycle may have begun between two probes
            for size in itertools.islice((n for n in range(first, top + 1, period) if n not in self.probes), 2):
                fresh += [n for n in (size - 1, size, size + 1) if n <= top]
        return sorted({n for n in fresh if n not in self.probes and _label(pattern, n) != UNKNOWN})


def _label(pattern: Pattern, size: int) -> Label:
    candidates = {*pattern.probes.values(), UNKNOWN}
    return next(c for c in candidates if pattern.matches(np.array([size]), lambda label: label == c)[0])


def _cycle(probes: dict[int, Label], period: int) -> tuple[Label, ...]:
    """Labels by remainder, if the probes agree on them, and either show them all or single one out."""
    seen: dict[int, Label] = {}
    if not probes or max(probes) < 2 * period:
        return ()
    if any(seen.setdefault(size % period, label) != label for size, label in probes.items()):
        return ()
    counts = Counter(seen.values()).most_common()
    if len(counts) < 2 or (len(seen) < period and (len(counts) > 2 or counts[1][1] > 1)):
        return ()
    return tuple(seen.get(remainder, counts[0][0]) for remainder in range(period))
