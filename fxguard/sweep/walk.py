"""Follow a job's steps until one fails or the state repeats, leaping over the stretches where it only counts.

A queue of 65,536 keys comes round after hundreds of steps. Its cursor moves in a straight line until then, so it is
set ahead, and a few steps from there find the first that leaves the line.
"""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..batches import Runs
from ..contract.records import Case, Trace
from ..run.program import Program
from ..run.state import Gauge
from .stride import Stride, Strider
from .survey import Survey, farthest


class End(enum.Enum):
    WORKS = enum.auto()  # the state repeats, or the job is over
    INFERRED = enum.auto()  # a cursor has come round in several ways, and is taken to go on doing so
    UNDECIDED = enum.auto()
    FAILS = enum.auto()


class Walked(NamedTuple):
    end: End
    cost: float
    trace: Trace | None = None  # of the step that fails; its case has all the steps before it


class _Ended(Exception):
    def __init__(self, end: End, trace: Trace | None = None) -> None:
        self.end, self.trace = end, trace


def walk(program: Program, survey: Survey, runs: Runs, most_steps: int, patience: float) -> Walked:
    """`runs` are one epoch, which is repeated. Past a cost of `patience`, inference will do."""

    def follow(strider: Strider) -> Walked:
        try:
            _Walk(strider, survey, runs, most_steps, patience).follow()
        except _Ended as ended:
            return Walked(ended.end, strider.cost, ended.trace)
        return Walked(End.WORKS, strider.cost)

    return Strider.run(program, {size for size, _ in runs}, follow)


def sizes_in_order(runs: Runs) -> Iterator[int]:
    """Epoch after epoch, without end."""
    return itertools.chain.from_iterable(itertools.repeat(size, count) for size, count in itertools.cycle(runs))


class _Walk:
    def __init__(self, strider: Strider, survey: Survey, runs: Runs, most_steps: int, patience: float) -> None:
        self.strider, self.survey, self.policy = strider, survey, strider.program.policy
        self.runs = runs if len(runs) > 1 else ((runs[0][0], most_steps),)
        self.most_steps, self.patience = most_steps, patience
        self.steps = 0  # of the job, with those that were leapt over
        self.laps: set[Hashable] = set()  # the keys of the steps in which a cursor came round
        self.last: Stride | None = None

    def follow(self) -> None:
        epoch_ends: set[Hashable] = set()
        while self.steps < self.most_steps:
            for size, count in self.runs:
                self.advance(size, min(self.steps + count, self.most_steps))
            assert self.last is not None
            key = self.survey.key(self.last)
            if key in epoch_ends and self.has_seen_all_code:
                return
            epoch_ends.add(key)

    @property
    def has_seen_all_code(self) -> bool:
        return self.steps >= self.survey.near_steps and self.survey.later_sites <= self.strider.sites

    def advance(self, size: int, end: int) -> None:
        """Go on to step `end`. The last step is really taken, so that `last` is true."""
        recent: list[Stride] = []
        met: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        while self.steps < end:
            stride = self.take(size)
            key, left = self.survey.key(stride), max(end - self.steps - 1, 0)
            recent = [*recent[-2:], stride]
            if key in met and self.has_seen_all_code:
                if len(self.runs) == 1:
                    raise _Ended(End.WORKS)
                self.skip_cycles(stride, *met[key], left)
                recent, met = [], {}
                continue
            met[key] = self.steps, stride.gauges(self.survey.gauges)
            if len(recent) == 3 and self.steps >= self.survey.near_steps and self.leap(recent, left):
                recent = []

    def take(self, size: int) -> Stride:
        strider, policy = self.strider, self.policy
        if len(self.laps) >= policy.laps_shown and strider.cost > self.patience:
            raise _Ended(End.INFERRED)
        if strider.cost > policy.walk_cost and strider.taken >= policy.least_walked_steps:
            raise _Ended(End.UNDECIDED)
        stride = strider.take(size)
        if stride.trace.error:
            before = tuple(itertools.islice(sizes_in_order(self.runs), self.steps))
            raise _Ended(End.FAILS, replace(stride.trace, case=Case(size, before=before)))
        if self.last is not None and self.came_round(self.last, stride):
            self.laps.add(self.survey.key(stride))
        self.steps, self.last = self.steps + 1, stride
        return stride

    def came_round(self, before: Stride, after: Stride) -> bool:
        gauges = self.survey.gauges
        pairs = list(zip(before.gauges(gauges), after.gauges(gauges), strict=True))
        if before.form == after.form and before.trace.size == after.trace.size:
            pairs += zip(before.numbers, after.numbers, strict=True)
        return any(0 <= new < old for old, new in pairs)

    def skip_cycles(self, stride: Stride, then: int, gauges_then: tuple[int, ...], most: int) -> None:
        period, gauges = self.steps - then, self.survey.gauges
        cycles = most // period
        lines = zip(gauges, gauges_then, stride.gauges(gauges), strict=True)
        self.strider.go_to(stride, {gauge: now + cycles * (now - old) for gauge, old, now in lines})
        self.steps += cycles * period

    def leap(self, strides: Sequence[Stride], most: int) -> bool:
        """Skip as many steps as stay on the line through these three. Returns whether there were any."""
        line = _Line.through(strides, self.survey)
        if line is None or most < 2:
            return False
        most = min(most, farthest(strides, line.gains, self.policy))

        def holds(steps: int) -> bool:
            return line.predicts(self.strider.try_from(line.last, line.gauges_after(steps - 1)), steps)

        steps = _last_where(holds, (1, *line.likely_ends(), most), most)
        self.strider.go_to(line.last, line.gauges_after(steps))
        self.steps += steps
        return steps > 0


class _Line(NamedTuple):
    last: Stride
    gains: dict[Gauge, int]  # what a step adds to each gauge that moves
    number_gains: tuple[int, ...]

    @staticmethod
    def through(strides: Sequence[Stride], survey: Survey) -> _Line | None:
        if len({stride.form for stride in strides}) > 1:
            return None
        points = [(*stride.gauges(survey.gauges), *stride.numbers) for stride in strides]
        earlier, later = (_differences(*pair) for pair in itertools.pairwise(points))
        gains = {gauge: gain for gauge, gain in zip(survey.gauges, later, strict=False) if gain}
        return _Line(strides[-1], gains, later[len(survey.gauges) :]) if gains and earlier == later else None

    def gauges_after(self, steps: int) -> dict[Gauge, int]:
        return {gauge: self.last.state.gauges[gauge] + steps * gain for gauge, gain in self.gains.items()}

    def predicts(self, stride: Stride, steps: int) -> bool:
        numbers = tuple(n + steps * gain for n, gain in zip(self.last.numbers, self.number_gains, strict=True))
        if stride.trace.error or stride.form != self.last.form or stride.numbers != numbers:
            return False
        return self.gauges_after(steps).items() <= stride.state.gauges.items()

    def likely_ends(self) -> Iterator[int]:
        """Where a gauge reaches the length of the longest tensor."""
        for gauge, gain in list(self.gains.items())[:2]:
            steps = (self.last.state.longest_axis - self.last.state.gauges[gauge]) // gain
            yield from (steps, steps + 1, steps - 1)


def _differences(before: Sequence[int], after: Sequence[int]) -> tuple[int, ...]:
    return tuple(new - old for old, new in zip(before, after, strict=True))


def _last_where(holds: Callable[[int], bool], guesses: Sequence[int], most: int) -> int:
    """The largest number up to `most` for which a condition holds, given that it holds for all below that."""
    low, high, waiting = 0, most + 1, list(guesses)
    while high - low > 1:
        middle = math.isqrt(low * high) if high > 4 * low > 0 else (low + high) // 2
        number = waiting.pop(0) if waiting else middle
        if low < number < high:
            low, high = (number, high) if holds(number) else (low, number)
    return low
