"""The points to check where a job has axes besides the batch: as they were asked for, and as one replica sees them."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..batches import Batches
from ..contract.points import Points
from ..grid import BATCH_AXIS, Axis, Grid
from ..sizes import SizeSet


@dataclass(frozen=True)
class Space:
    batches: Batches
    points: Points  # as requested: all of their grid, but for those that a loader would not yield
    runnable: Points  # those for which there are inputs; at a loader's others only shapes can speak

    @property
    def grid(self) -> Grid:
        return self.points.grid

    @cached_property
    def local_grid(self) -> Grid:
        """The grid with the batch sizes that one replica sees."""
        if self.batches.replicas == 1:
            return self.grid
        batch, *others = self.grid.axes
        return Grid((Axis(BATCH_AXIS, self.batches.local, batch.example), *others))

    def local(self, points: Points) -> Points:
        """Return what the replicas see at these requested points."""
        if self.batches.replicas == 1:
            return points
        mask = np.zeros(self.local_grid.shape, bool)
        for chunks in self.batches.first_and_last_chunk:
            np.logical_or.at(mask, chunks, self.grid.mask(points.numbers))
        return Points(self.local_grid, self.local_grid.points(mask))

    def containing(self, local: Points) -> Points:
        """Return the requested points that give some replica one of these."""
        if self.batches.replicas == 1:
            return self.points & local
        mask, (first, last) = self.local_grid.mask(local.numbers), self.batches.first_and_last_chunk
        return self.points & Points(self.grid, self.grid.points(mask[first] | mask[last]))

    def at_any_length(self, sizes: SizeSet) -> Points:
        """Return the requested points that have one of these batch sizes."""
        return self.points.with_sizes(sizes)

    def at_example_lengths(self, points: Points) -> Points:
        """Return those of the points at which no axis but the batch differs from the example."""
        return Points(self.grid, self.grid.at_example_lengths) & points
