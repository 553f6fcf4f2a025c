"""What a finished sweep knows of one program, in one mode and on one grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

from ..contract.cover import Cover, Failure
from ..contract.kernel import Kernel
from ..contract.points import NO_POINTS, Points
from .entries import Unknown
from .runner import Runner


@dataclass(frozen=True, eq=False)
class Sweep:
    """The batch sizes in it are those that one replica sees."""

    runner: Runner  # makes any further runs; a later round has its own
    points: Points  # those that it was to decide
    runnable: Points  # those among them for which there are inputs
    covers: tuple[Cover, ...]  # the example's comes first
    failures: tuple[Failure, ...] = ()
    later_failures: tuple[Failure, ...] = ()  # those that show only after other steps
    undecided: tuple[Unknown, ...] = ()
    ran: Points = NO_POINTS  # one step on ordinary data was really run there
    inferred: Points = NO_POINTS
    excused: Points = NO_POINTS  # our own ordinary batch fails there, and the job's would not
    left_out: Points = NO_POINTS  # no batch of the loader's has them, and shapes did not speak for them

    @property
    def training(self) -> bool:
        return self.runner.program.training

    @cached_property
    def kernel_rows(self) -> dict[Kernel, int]:
        """The most rows that each kernel is given at any point."""
        return self.runner.kernels.most_rows(self.covers)
