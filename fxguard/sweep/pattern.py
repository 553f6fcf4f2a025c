"""Probe size by size, likeliest first, and infer the rest from a pattern that has predicted fresh probes."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ..core.clock import Clock, OutOfTime
from ..core.policy import Policy
from ..sizes import Array, SizeSet

#: None where the size works; otherwise anything that tells one failure from another.
Label = Hashable
UNKNOWN = "unknown"

# Code treats small sizes, and the sizes at and just past a power of two, apart from others.
_LIKELY = (1, 2, 3, 4, 5, 7, 8, 9, 13, *(2**k + d for k in range(4, 25) for d in (0, 1)))
_IF_CHEAP = (6, 10, 11, 12, 15, 20, 21, 24, 31, 48, 63, 96, 100, 117, 127, 255, 1000)
_CHANGES_OF_ONE_INTERVAL = 2  # where it starts, and where it ends


class Probe(NamedTuple):
    """One try at one size."""

    label: Label
    cost: float


class Effort(NamedTuple):
    """How far one search goes. The costs come from the `Policy`."""

    largest: int  # never probe above this
    shown_at: int  # a pattern seen this far may be extended to larger sizes
    probe_cost: float  # past `shown_at`, stop climbing at probes that cost this
    every_size_cost: float  # run every size if that costs no more


@dataclass(frozen=True)
class Pattern:
    """Labels at the probed sizes, and what they imply for the others."""

    probes: dict[int, Label] = field(default_factory=dict)
    start: int = 0  # above this size the labels repeat as in `cycle`, which is indexed by remainder
    cycle: tuple[Label, ...] = ()
    confirmed: bool = False
    open_ended: bool = False
    cut_short: bool = False  # time ran out, so it speaks for the probes alone

    def matches(self, sizes: Array, wanted: Callable[[Label], bool]) -> Array:
        """Return, for each size, whether its label is a wanted one. It is UNKNOWN where nothing can be said."""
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
        """Return those of the sizes that have this label."""
        values = sizes.array()
        return SizeSet(values[self.matches(values, lambda other: other == label)])


def find_pattern(
    sizes: SizeSet,
    probe: Callable[[int], Probe],
    effort: Effort,
    policy: Policy,
    clock: Clock,
    hints: Iterable[int] = (),
    known: Iterable[int] = (),
) -> Pattern:
    """Probe some of the sizes, and return a pattern that speaks for as many of the others as it can.

    `hints` are sizes that may be boundaries. `known` ones have been tried, so the pattern must agree with them. If
    time runs out the pattern is `cut_short`, and the caller must leave the sizes that it labels UNKNOWN undecided.
    """
    search = _Search(sizes, probe, effort, policy, clock)
    with contextlib.suppress(OutOfTime):
        return search.run(hints, known)
    return Pattern(search.probes, cut_short=True)


class _Search:
    def __init__(
        self, sizes: SizeSet, probe: Callable[[int], Probe], effort: Effort, policy: Policy, clock: Clock
    ) -> None:
        self.sizes, self.probe, self.effort, self.policy, self.clock = sizes, probe, effort, policy, clock
        self.top = min(sizes.last, effort.largest)
        self.probes: dict[int, Label] = {}
        self.costs: dict[int, float] = {}

    def run(self, hints: Iterable[int], known: Iterable[int]) -> Pattern:
        """Probe the likely sizes, then fit patterns until one predicts fresh probes. With none, probe what fits."""
        if len(self.sizes) <= self.policy.few_sizes:
            self.take(*self.sizes.up_to(self.top))
        climbed = not self.sizes - self.probes or self.climb(hints)
        self.take(*(size for size in sorted(known) if size <= self.top))
        if self.take_the_rest() or not self.probes:
            return Pattern(self.probes)
        for _ in range(self.policy.most_fits):
            pattern = self.fit()
            if pattern is None:
                break
            expected = {n: _label(pattern, n) for n in self.fresh_sizes(pattern)}
            self.take(*expected)
            if all(self.probes[n] == label for n, label in expected.items()):
                return replace(pattern, probes=self.probes, open_ended=climbed or bool(pattern.cycle))
        self.take(*itertools.islice(self.sizes.up_to(self.top), self.policy.most_probes))  # there is no pattern
        return Pattern(self.probes)

    def cost(self, size: int) -> float:
        """Return what a probe is expected to cost, going by the smallest and the largest so far."""
        if not self.costs:
            return 0.0
        low, high = min(self.costs), max(self.costs)
        slope = (self.costs[high] - self.costs[low]) / (high - low) if high > low else self.costs[low] / low
        return self.costs[low] + max(slope, 0.0) * max(size - low, 0)

    def take(self, *sizes: int) -> None:
        for size in sizes:
            if size in self.probes:
                continue
            expected = self.cost(size)
            self.clock.require(expected)
            with self.clock.running(expected):
                self.probes[size], cost = self.probe(size)
            if self.probes[size] != UNKNOWN:
                self.costs[size] = cost

    def climb(self, hints: Iterable[int]) -> bool:
        """Probe the likely sizes. Returns whether that went far enough to speak for larger ones."""
        main = {*_LIKELY, *(n + d for n in hints for d in (0, 1)), self.top}
        for size in sorted(n for n in {*main, *_IF_CHEAP} if 0 < n <= self.top):
            if size not in main and self.cost(size) > self.effort.probe_cost * self.policy.cheap_share:
                continue
            is_costly = self.cost(size) > self.effort.probe_cost or sum(self.costs.values()) > self.policy.climb_cost
            if is_costly and max(self.probes) >= self.effort.shown_at:
                return True
            self.take(size)
        return self.top >= min(self.effort.shown_at, self.policy.shortest_climb)

    def take_the_rest(self) -> bool:
        """Run all other sizes if that is cheap enough. Returns whether none is left."""
        rest = self.sizes - self.probes
        if not rest:
            return True
        if rest.last > self.effort.largest or len(rest) > self.policy.most_probes:
            return False
        if len(rest) * self.cost(int(rest.array().mean())) > self.effort.every_size_cost:
            return False
        self.take(*rest)
        return True

    def changes(self) -> list[tuple[int, int]]:
        """Return the neighbouring probes whose labels differ. One row is a special case, and no part of a pattern."""
        points = sorted(self.probes)
        return [(a, b) for a, b in itertools.pairwise(points) if self.probes[a] != self.probes[b] and b > 2]

    def fit(self) -> Pattern | None:
        """Find the first boundaries, then the simplest pattern that agrees with every probe."""
        policy = self.policy
        while gap := next(((a, b) for a, b in self.changes()[: policy.exact_boundaries] if b - a > 1), None):
            self.take(sum(gap) // 2)
        for edge, _ in self.changes()[:1]:  # the last good size is often a step
            self.take(*(size for size in (2 * edge, 2 * edge + 1, 3 * edge) if size <= self.top))
        if periodic := self.fit_a_cycle():
            return periodic
        while gap := next(((a, b) for a, b in self.changes() if b - a > 1), None):
            if len(self.changes()) > policy.most_boundaries:
                return None
            self.take(sum(gap) // 2)
        return Pattern(dict(self.probes), confirmed=True, open_ended=True)

    def fit_a_cycle(self) -> Pattern | None:
        """Return the cycle with the shortest period that agrees with every probe past some start."""
        policy, changes = self.policy, self.changes()
        if len(changes) <= _CHANGES_OF_ONE_INTERVAL:
            return None
        long_periods = {n - d for n in self.probes for d in (0, 1) if n > policy.short_periods}
        for period in sorted({*range(2, policy.short_periods + 1), *long_periods}):
            for start in (0, 1, *(a for a, _ in changes[: policy.exact_boundaries])):
                if cycle := _cycle({n: label for n, label in self.probes.items() if n > start}, period):
                    return Pattern(dict(self.probes), start, cycle, confirmed=True, open_ended=True)
        return None

    def fresh_sizes(self, pattern: Pattern) -> list[int]:
        """Return unprobed sizes that would expose the pattern if it were wrong."""
        points, count = sorted(self.probes), self.policy.fresh_probes
        gaps = [(a + b) // 2 | 1 for a, b in itertools.pairwise(points) if b - a > 2]
        fresh = gaps[:: max(len(gaps) // count, 1)][:count]
        if self.cost(points[-1]) < self.effort.probe_cost / 2:
            fresh += gaps[-1:]
        if pattern.cycle:
            period = len(pattern.cycle)
            rare = Counter(pattern.cycle).most_common()[-1][0]
            first = pattern.start + 1 + (pattern.cycle.index(rare) - pattern.start - 1) % period
            if first > period:  # the cycle may have begun between two probes
                fresh.append(first - period)
            for size in itertools.islice((n for n in range(first, self.top + 1, period) if n not in self.probes), 2):
                fresh += [n for n in (size - 1, size, size + 1) if n <= self.top]
        return sorted({n for n in fresh if n not in self.probes and _label(pattern, n) != UNKNOWN})


def _label(pattern: Pattern, size: int) -> Label:
    candidates = {*pattern.probes.values(), UNKNOWN}
    return next(c for c in candidates if pattern.matches(np.array([size]), lambda label: label == c)[0])


def _cycle(probes: dict[int, Label], period: int) -> tuple[Label, ...]:
    """Return the labels by remainder, if the probes agree on them, and either show them all or single one out."""
    seen: dict[int, Label] = {}
    if not probes or max(probes) < 2 * period:
        return ()
    if any(seen.setdefault(size % period, label) != label for size, label in probes.items()):
        return ()
    counts = Counter(seen.values()).most_common()
    if len(counts) < 2 or (len(seen) < period and (len(counts) > 2 or counts[1][1] > 1)):
        return ()
    return tuple(seen.get(remainder, counts[0][0]) for remainder in range(period))
