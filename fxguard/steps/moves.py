"""The ways in which a training loop moves a batch to its GPU."""

import enum


class Move(enum.Enum):
    """Which inputs go to the placement's device."""

    NONE = enum.auto()
    ALL = enum.auto()
    ALL_BUT_LENGTHS = enum.auto()  # packing a sequence wants its lengths on the CPU
