"""What the script's processes and the command tell each other about evaluations."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.location import Location

#: The name of a lane, and the number of one of its passes.
PassKey = tuple[str, int]


class Moment(NamedTuple):
    when: str
    step: int


@dataclass
class Evaluation:
    """One whole pass, on one rank, in which a model was called and nothing trained."""

    key: PassKey
    moment: Moment
    built: Location  # the user's line that makes the loader
    loop: Location  # and the one that goes through it
    data: tuple[int, int]  # the id and the length of the data set, behind any `Subset`

    samples: int | None = None  # that it is meant to go through; all ranks together, if it `is_shared`
    given: int = 0
    batch_size: int = 0
    is_shared: bool = False
    is_padded_by_torch: bool = False  # by its DistributedSampler, whose repeats are known
    drops_batches: bool = False
    has_own_sampler: bool = False  # which may mean to give only some of the samples
    cuts_repeats: bool = False  # by the number of samples
    may_keep_ids_once: bool = False
    rows_after: int = 0  # of a call of a model that follows with no loader

    steps: range = range(0)
    work: float = 0.0
    has_other_cuts: bool = False  # one batch has none, and nor have batches of one sample
    obstacle: str = ""  # why those cannot be tried
    norm_in_training: Location | None = None  # the line that calls a model whose BatchNorm is so
    is_padded: bool = False  # its batches differ in a length


class Printed(NamedTuple):
    """One line of text with numbers that follows an evaluation."""

    after: PassKey
    line: Location
    text: str


class Cuts(enum.Enum):
    """What an attempt does with the passes that are compared."""

    USUAL = enum.auto()
    OTHER = enum.auto()
    FEWER = enum.auto()  # each two batches are one
    USUAL_WITH_OTHER_DRAWS = enum.auto()
    WITHOUT_REPEATS = enum.auto()  # that a DistributedSampler pads with


class Recut(NamedTuple):
    passes: frozenset[PassKey]
    cuts: Cuts
    with_their_last_batch: frozenset[PassKey]  # which accelerate trims to the size that it expects


@dataclass
class BatchingAccount:
    evaluations: dict[PassKey, Evaluation] = field(default_factory=dict)  # of each lane, the first and the last few
    printed: list[Printed] = field(default_factory=list)
    weights: dict[PassKey, float] = field(default_factory=dict)  # a sum of them, in each pass that is compared
