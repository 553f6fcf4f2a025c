"""Settle which points are to be checked, where a job has axes besides the batch."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..batches import Batches
from ..core.policy import Policy
from ..errors import UsageError
from ..grid import BATCH_AXIS, Axis, Grid
from ..loader.data import Data
from ..loader.lengths import Varying, varying
from ..loader.samples import LoaderRaised
from ..run.example import Example
from ..run.stepper import Step
from ..sizes import LARGEST, SizeSet
from . import readings, stretching
from .readings import Reading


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


@dataclass(frozen=True)
class OtherAxes:
    """The ways to read the example, with the sizes of their other axes."""

    ways: list[Reading]
    sizes: Mapping[str, SizeSet]
    varying: Varying | None = None  # if those sizes are a loader's own

    def space(self, example: Example, batches: Batches, policy: Policy) -> Space | None:
        """The example's own lengths are always among the points."""
        if example.stretch is None and self.sizes and self.varying is None:
            raise UsageError(
                f"the loader's batches cannot be given another {next(iter(self.sizes))!r} by themselves: pass dims too"
            )
        if example.stretch is None:
            return None
        others = [Axis(name, self.sizes[name] | [length], length) for name, length in example.stretch.lengths.items()]
        grid = Grid((Axis(BATCH_AXIS, batches.requested, example.size), *others))
        if self.varying is None:
            return Space(batches, grid, grid.everything, grid.everything)
        points = self.varying.reachable(grid, policy)
        return Space(batches, grid, points | grid.example_line, points & self.varying.real(grid) | grid.example_line)


def of_example(
    example: Any,
    options: Mapping[str, Any],
    axes: Mapping[str, SizeSet],
    step: Step | None,
    sizes: Sequence[int],
    wrapper_dim: int | None,
) -> OtherAxes:
    """The last three are as for `readings.of_example`."""
    read = functools.partial(readings.of_example, options=options, step=step, sizes=sizes, wrapper_dim=wrapper_dim)
    if stretching.takes_lengths(example, axes):
        return OtherAxes(stretching.by_keywords(example, axes, options.get("dims"), read), axes)
    return OtherAxes(
        stretching.by_dims(read(example), axes, options.get("dims"), options.get("loss") is not None), axes
    )


def of_data(
    ways: list[Reading],
    data: Data,
    options: Mapping[str, Any],
    axes: Mapping[str, SizeSet] | None,
    batch_sizes: int,
    policy: Policy,
) -> OtherAxes:
    """With no `dims`, the axes are those that vary in the data. `batch_sizes` is the number of those to be checked."""
    dims = options.get("dims")
    found = None if dims is not None or axes == {} else varying(data, policy)
    if found and (unknown := set(axes or ()) - set(found.places)):
        raise UsageError(
            f"no input is known to have the axis {min(unknown)!r}: pass dims to say where it lies, or one of the "
            f"loader's own axes, which are {', '.join(found.places)}"
        )
    if found is None:
        return OtherAxes(stretching.by_dims(ways, axes or {}, dims, options.get("loss") is not None), axes or {})
    sizes = {**found.sizes, **(axes or {})}
    if axes or batch_sizes * math.prod(len(each) + 1 for each in sizes.values()) <= LARGEST:
        with contextlib.nullcontext() if axes else contextlib.suppress(LoaderRaised):
            return OtherAxes(stretching.by_data(ways, found, resizes=bool(axes)), sizes, None if axes else found)
    return OtherAxes(ways, {})
