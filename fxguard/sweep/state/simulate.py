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
from . import landmarks
from .classify import StateKinds
from .fast_forward import fast_forward
from .step_record import StepRecord, StepTaker


class End(enum.Enum):
    WORKS = enum.auto()  # the state repeats, or the job is over
    INFERRED = enum.auto()  # a cursor has come round in several ways, and is taken to go on doing so
    UNDECIDED = enum.auto()
    FAILS = enum.auto()


class Simulated(NamedTuple):
    end: End
    cost: float
    trace: Trace | None = None  # of the step that fails; its case has all the steps before it


class _Ended(Exception):
    """Ends a simulation from within a step."""

    def __init__(self, end: End, trace: Trace | None = None) -> None:
        self.end, self.trace = end, trace


def simulate(program: Program, kinds: StateKinds, runs: Runs, most_steps: int, patience: float) -> Simulated:
    """Take a job's steps on a fresh copy, and skip those that can be predicted.

    `runs` are one epoch, which is repeated. Past a cost of `patience`, the rest may be inferred.
    """

    def follow(taker: StepTaker) -> Simulated:
        try:
            _Simulation(taker, kinds, runs, most_steps, patience).follow()
        except _Ended as ended:
            return Simulated(ended.end, taker.cost, ended.trace)
        return Simulated(End.WORKS, taker.cost)

    def visit_landmarks(taker: StepTaker) -> tuple[int, Trace] | None:
        return landmarks.first_failure(taker, kinds.landmarks, kinds.counters, runs, most_steps)

    simulated = StepTaker.run(program, dict(runs), follow)
    if simulated.end is not End.FAILS and not kinds.knows_all_landmarks:
        simulated = Simulated(End.UNDECIDED, simulated.cost)
    failure = StepTaker.run(program, dict(runs), visit_landmarks) if kinds.landmarks else None
    if failure is None or (simulated.trace and len(simulated.trace.case.before) <= failure[0]):
        return simulated
    return Simulated(End.FAILS, simulated.cost, _after(runs, *failure))


def _after(runs: Runs, steps: int, trace: Trace) -> Trace:
    """Return the trace as that of the step which follows so many of the job's."""
    return replace(trace, case=Case(trace.size, before=tuple(itertools.islice(sizes_in_order(runs), steps))))


def sizes_in_order(runs: Runs) -> Iterator[int]:
    """Yield the size of each step, epoch after epoch, without end."""
    return itertools.chain.from_iterable(itertools.repeat(size, count) for size, count in itertools.cycle(runs))


class _Simulation:
    def __init__(self, taker: StepTaker, kinds: StateKinds, runs: Runs, most_steps: int, patience: float) -> None:
        self.taker, self.kinds, self.policy = taker, kinds, taker.program.policy
        self.runs, self.most_steps, self.patience = runs, most_steps, patience
        self.epochs = 0  # that were not skipped
        self.steps = 0  # of the job, with those that were skipped
        self.turns = 0  # steps in which a cursor came round
        self.laps: set[Hashable] = set()  # their keys
        self.last: StepRecord | None = None

    def follow(self) -> None:
        """Go through the epochs until one ends as an earlier one did, or the job is over."""
        epoch_ends: set[Hashable] = set()
        length = steps_in(self.runs)
        previous: StepRecord | None = None  # the last step of the epoch before
        while self.steps < self.most_steps:
            turns = self.turns
            for size, count in self.runs:
                self.advance(size, min(self.steps + count, self.most_steps))
            assert self.last is not None
            key, self.epochs = self.kinds.key(self.last), self.epochs + 1
            if len(self.runs) > 1 and self.epochs < self.kinds.near_steps:
                continue  # code that runs every few steps may yet meet the short batch
            if key in epoch_ends and self.has_seen_all_code:
                return
            epoch_ends.add(key)
            steps_left = self.most_steps - self.steps
            has_skipped = (
                previous and self.turns == turns and self.skip_ahead([previous, self.last], length, steps_left)
            )
            previous = None if has_skipped else self.last

    @property
    def has_seen_all_code(self) -> bool:
        """Whether each size has met the code that runs only at some counts, so that a repeat may end the work."""
        is_reached = all(self.kinds.later_sites <= sites for sites in self.taker.sites.values())
        return is_reached and self.steps >= self.kinds.near_steps

    def advance(self, size: int, end: int) -> None:
        """Go on to step `end`. The last step is really taken, so that `last` is true."""
        recent: list[StepRecord] = []
        met: dict[Hashable, tuple[int, tuple[int, ...]]] = {}
        while self.steps < end:
            record = self.take(size)
            key, left = self.kinds.key(record), max(end - self.steps - 1, 0)
            recent = [*recent[-2:], record]
            if key in met and self.has_seen_all_code:
                if len(self.runs) == 1 and end == self.most_steps:
                    raise _Ended(End.WORKS)
                self.skip_cycles(record, *met[key], left)
                recent, met = [], {}
                continue
            met[key] = self.steps, record.integers(self.kinds.changing)
            if len(recent) == 3 and self.skip_ahead(recent, spacing=1, steps_left=left):
                recent = []

    def skip_ahead(self, records: Sequence[StepRecord], spacing: int, steps_left: int) -> bool:
        """Fast-forward along the trend of steps that are `spacing` apart. Returns whether any step was skipped."""
        if self.steps < self.kinds.near_steps:
            return False
        intervals = fast_forward(self.taker, records, self.kinds.changing, steps_left // spacing)
        self.steps += intervals * spacing
        return intervals > 0

    def take(self, size: int) -> StepRecord:
        """Take the next step. Raises _Ended if it fails, if the state has come round as before, or at the budget."""
        taker, policy = self.taker, self.policy
        if len(self.laps) >= policy.laps_shown and taker.cost > self.patience:
            raise _Ended(End.INFERRED)
        if taker.cost > policy.simulation_cost and taker.taken >= policy.least_simulated_steps:
            raise _Ended(End.UNDECIDED)
        record = taker.take(size)
        if record.trace.error:
            raise _Ended(End.FAILS, _after(self.runs, self.steps, record.trace))
        if self.last is not None and self.came_round(self.last, record):
            if len(self.runs) == 1 and self.kinds.key(record) in self.laps and self.has_seen_all_code:
                raise _Ended(End.WORKS)
            self.turns += 1
            self.laps.add(self.kinds.key(record))
        self.steps, self.last = self.steps + 1, record
        return record

    def came_round(self, before: StepRecord, after: StepRecord) -> bool:
        """Whether a state integer or an argument has fallen back between two steps, as a cursor does at its end."""
        integers = self.kinds.changing
        pairs = list(zip(before.integers(integers), after.integers(integers), strict=True))
        if before.form == after.form and before.trace.size == after.trace.size:
            pairs += zip(before.numbers, after.numbers, strict=True)
        return any(0 <= new < old for old, new in pairs)

    def skip_cycles(self, record: StepRecord, then: int, values_then: tuple[int, ...], most: int) -> None:
        """Skip whole cycles of at most `most` steps, now that the state is as it was at step `then`."""
        period, integers = self.steps - then, self.kinds.changing
        cycles = most // period
        values = zip(integers, values_then, record.integers(integers), strict=True)
        self.taker.go_to(record, {integer: now + cycles * (now - old) for integer, old, now in values})
        self.steps += cycles * period
