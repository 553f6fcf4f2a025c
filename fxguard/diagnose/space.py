"""Settle which points are to be checked, where a job has axes besides the batch."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..batches import Batches
from ..grid import BATCH_AXIS, Axis, Grid
from ..sizes import SizeSet


@dataclass(frozen=True)
class Space:
    """The points as they were asked for, and as one replica sees them."""

    batches: Batches
    grid: Grid
    points: SizeSet  # all but those that a loader would not yield
    runnable: SizeSet  # those for which there are inputs; at a loader's others only shapes can speak

    @cached_property
    def local_grid(self) -> Grid:
        batch, *others = self.grid.axes
        return Grid((Axis(BATCH_AXIS, self.batches.local, batch.example), *others))

    def local(self, points: SizeSet) -> SizeSet:
        """What the replicas see at these requested points."""
        if self.batches.replicas == 1:
            return points
        mask = np.zeros(self.local_grid.shape, bool)
        for chunks in self.batches.first_and_last_chunk:
            np.logical_or.at(mask, chunks, self.grid.mask(points))
        return self.local_grid.points(mask)

    def containing(self, local: SizeSet) -> SizeSet:
        """The requested points that give some replica one of these."""
        if self.batches.replicas == 1:
            return local & self.points
        mask, (first, last) = self.local_grid.mask(local), self.batches.first_and_last_chunk
        return self.grid.points(mask[first] | mask[last]) & self.points

    def at_any_length(self, sizes: SizeSet) -> SizeSet:
        return self.grid.box({BATCH_AXIS: sizes}) & self.points

    def on_the_line(self, points: SizeSet) -> SizeSet:
        """The batch sizes that are among these points at the example's other lengths."""
        return self.grid.sizes_on(BATCH_AXIS, points & self.grid.example_line)
