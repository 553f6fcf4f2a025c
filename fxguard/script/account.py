"""What one of the script's processes tells the command. It is written anew twice a second, and stays small."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..core.location import Location
from .batching.records import BatchingAccount
from .real.parcel import ModelRepairs

if TYPE_CHECKING:  # that would import numpy before the script has set its variables
    from ..report.model import Finding
    from ..source.callers import Observed

_MOST_SPANS = 400


@dataclass
class Spans:
    """Stretches of steps, in order. When there are too many, the closest neighbours are joined."""

    items: list[tuple[int, int]] = field(default_factory=list)  # each is a first step, and the one after its last

    def add(self, step: int, is_a_new_span: bool = False) -> None:
        if self.items and self.items[-1][1] == step and not is_a_new_span:
            self.items[-1] = self.items[-1][0], step + 1
            return
        self.items.append((step, step + 1))
        if len(self.items) > _MOST_SPANS:
            self._coarsen()

    def _coarsen(self) -> None:
        gaps = sorted(range(1, len(self.items)), key=lambda i: self.items[i][0] - self.items[i - 1][1])
        closed = set(gaps[: len(gaps) // 2])
        joined: list[tuple[int, int]] = []
        for index, (first, end) in enumerate(self.items):
            joined.append((joined.pop()[0], end) if index in closed else (first, end))
        self.items = joined


@dataclass
class Lane:
    """The steps that one loader feeds, or those that none does."""

    name: str
    passes: int = 0
    steps: int = 0
    trains: bool = False
    spans: Spans = field(default_factory=Spans)
    samples: int | None = None  # None for a stream that has not ended, and where there is no loader
    samples_read: int = 0
    batches_not_run: int = 0  # that were read, had shapes of their own, and were too many to compute
    batches: int | None = None  # of its last pass, if the loader knows that
    built: Location | None = None  # the user's line that makes the loader
    is_shared: bool = False  # its sampler shares one data set out among the ranks


class Cause(enum.Enum):
    """Why a process ended early."""

    RAISES = enum.auto()
    NOT_FINITE = enum.auto()
    HANGS = enum.auto()
    AGAIN = enum.auto()  # it needs other orders from its start
    USAGE = enum.auto()  # the script could not start
    UNDECIDED = enum.auto()


@dataclass(frozen=True)
class SkippedWork:
    """What had been skipped by the time of a failure."""

    work: float = 0.0
    is_in_this_step: bool = False
    work_of_a_step: float = 0.0
    start_of_pass: int = 0
    trains: bool = False  # that pass
    made_up_at: frozenset[Location] = frozenset()  # the user's lines that were given replayed results
    stale_batches_at: frozenset[Location] = frozenset()  # those that were given replayed batches
    is_on_a_real_batch: bool = False  # in the midst of a pass
    saved_at: frozenset[Location] = frozenset()  # and those that have saved a checkpoint


@dataclass(frozen=True)
class Stop:
    cause: Cause
    reason: str = ""  # for USAGE and UNDECIDED
    step: int = 0
    skipped: SkippedWork = SkippedWork()
    plain: Finding | None = None  # the failure as it was met
    explained: Finding | None = None  # the same, by the rule that knows its cause
    repairs: ModelRepairs | None = None  # verified, for that cause
    loop_lines: tuple[Location, ...] = ()  # that lead to that cause, if it is in the loop and not in a model
    is_an_exit: bool = False  # by `sys.exit`, which the script may have caught
    needs_training: bool = False  # a NaN of a kind that untrained weights give
    rank: int = 0
    waits_at: tuple[Location, ...] = ()  # for HANGS: the user's lines on the stacks of all waiting ranks
    is_by_lengths: bool = False  # and whether the ranks' loaders differ in length, which no skipping has changed
    wishes: dict[str, Any] = field(default_factory=dict)  # for AGAIN: fields of the orders

    @property
    def finding(self) -> Finding:
        found = self.explained or self.plain
        assert found is not None
        return found

    def is_like(self, other: Stop) -> bool:
        """Whether two attempts have met the same failure. A NaN's line is only known once its step is traced."""
        if self.cause is not other.cause or self.plain is None or other.plain is None:
            return False
        if self.cause is Cause.NOT_FINITE:
            return self.step == other.step
        if self.cause is Cause.HANGS:
            return set(self.waits_at) == set(other.waits_at)
        errors = {stop.error.partition(":")[0] for stop in (self.plain, other.plain)}
        return self.plain.location == other.plain.location and len(errors) == 1


class Wait(NamedTuple):
    """Where a rank waits for others that will never come."""

    name: str  # of the collective
    lines: tuple[Location, ...]  # the user's, the innermost first
    is_of_a_wrapper: bool  # DistributedDataParallel makes the call, or a backward
    is_unequal: bool  # another rank makes the same call with other tensors
    tensors: str  # in words
    when: str
    training_steps: int


class UnusedWeights(NamedTuple):
    """Those to which the last backward under DistributedDataParallel has given no gradient."""

    names: list[str]
    backward: Location | None
    built: Location | None  # the wrapper


@dataclass
class Account:
    pid: int
    started: float
    has_called_a_model: bool = False
    steps_computed: int = 0
    steps_replayed: int = 0
    computed: Spans = field(default_factory=Spans)
    lanes: list[Lane] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # those that did not end the process
    explanations: dict[str, str] = field(default_factory=dict)  # of their rules, by code
    notes: list[str] = field(default_factory=list)
    devices: set[str] = field(default_factory=set)
    made_up_at: set[Location] = field(default_factory=set)
    lost_sight_of_functions: bool = False
    has_own_repairs: bool = False  # a guard in the script would repair the real run
    names_cuda: bool = False  # and has got the CPU in its place
    has_counted_gpus: bool = False
    repaired: set[str] = field(default_factory=set)  # the digests of the models that have got repairs
    repairs: list[ModelRepairs] = field(default_factory=list)  # verified, for the errors among `findings`
    batching: BatchingAccount = field(default_factory=BatchingAccount)

    # If edits are on trial: how their lines were reached, and which axes had length 1 at each squeeze on them.
    observed: Observed | None = None
    squeezed: dict[tuple[Location, int], set[tuple[bool, ...]]] = field(default_factory=dict)

    # If it is a rank.
    world: int = 0  # from 1, for each set of ranks that the command has started
    rank: int = 0
    ranks: int = 0
    wait: Wait | None = None
    unused: UnusedWeights | None = None

    # Where it is now.
    step: int = 0
    training_steps: int = 0
    skipped: SkippedWork = SkippedWork()
    progress: str = ""  # for the live line
    moment: str = ""  # as a finding says when
    line: Location | None = None
    stop: Stop | None = None

    @property
    def steps(self) -> int:
        return self.steps_computed + self.steps_replayed

    def note(self, sentence: str) -> None:
        if sentence not in self.notes:
            self.notes.append(sentence)
