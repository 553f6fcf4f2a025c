"""Follow a job's steps until one fails or the state repeats."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ...batches import Runs, steps_in
from ...contract.records import Case, Trace
from ...record.program import Program
from .classify import Survey
from .fast_forward import leap
from .step_record import Stride, Strider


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
        self.runs, self.most_steps, self.patience = runs, most_steps, patience
        self.epochs = 0  # that were not leapt over
        self.steps = 0  # of the job, with those that were leapt over
        self.turns = 0  # steps in which a cursor came round
        self.laps: set[Hashable] = set()  # their keys
        self.last: Stride | None = None

    def follow(self) -> None:
        epoch_ends: set[Hashable] = set()
        length = steps_in(self.runs)
        previous: Stride | None = None  # the last step of the epoch before
        while self.steps < self.most_steps:
            turns = self.turns
            for size, count in self.runs:
                self.advance(size, min(self.steps + count, self.most_steps))
            assert self.last is not None
            key, self.epochs = self.survey.key(self.last), self.epochs + 1
            if len(self.runs) > 1 and self.epochs < self.survey.near_steps:
                continue  # code that runs every few steps may yet meet the short batch
            if key in epoch_ends and self.has_seen_all_code:
                return
            epoch_ends.add(key)
            steps_left = self.most_steps - self.steps
            has_leapt = previous and self.turns == turns and self.leap([previous, self.last], length, steps_left)
            previous = None if has_leapt else self.last

    @property
    def has_seen_all_code(self) -> bool:
        is_reached = all(self.survey.later_sites <= sites for sites in self.strider.sites.values())
        return is_reached and self.steps >= self.survey.near_steps

    def advance(self, size: int, end: int) -> None:
        """Go on to step `end`. The last step is really taken, so that `last` is true."""
        recent: list[Stride] = []
        met: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        while self.steps < end:
            stride = self.take(size)
            key, left = self.survey.key(stride), max(end - self.steps - 1, 0)
            recent = [*recent[-2:], stride]
            if key in met and self.has_seen_all_code:
                if len(self.runs) == 1 and end == self.most_steps:
                    raise _Ended(End.WORKS)
                self.skip_cycles(stride, *met[key], left)
                recent, met = [], {}
                continue
            met[key] = self.steps, stride.gauges(self.survey.gauges)
            if len(recent) == 3 and self.leap(recent, spacing=1, steps_left=left):
                recent = []

    def leap(self, strides: Sequence[Stride], spacing: int, steps_left: int) -> bool:
        if self.steps < self.survey.near_steps:
            return False
        spaces = leap(self.strider, strides, self.survey.gauges, steps_left // spacing)
        self.steps += spaces * spacing
        return spaces > 0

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
            if len(self.runs) == 1 and self.survey.key(stride) in self.laps and self.has_seen_all_code:
                raise _Ended(End.WORKS)
            self.turns += 1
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
