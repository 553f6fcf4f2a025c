"""The batch and the other axes together. Each choice of one size for every axis is a *point*.

Points are numbered from 1, with the last axis running fastest. So a set of points is a `SizeSet` of their numbers, and
its `first` is the point with the smallest batch and then the shortest lengths.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .errors import UsageError
from .sizes import LARGEST, PAST_THE_LIMIT, Array, Mask, SizeSet, from_mask, to_mask

BATCH_AXIS = "batch"
#: A size for each axis but the batch, by its name.
Lengths = tuple[tuple[str, int], ...]
Point = Mapping[str, int]  # the same with the batch


@dataclass(frozen=True)
class Axis:
    name: str
    sizes: SizeSet
    example: int  # the size that it has in the example

    def position(self, size: int) -> int:
        """Where one of its sizes stands among them, from 0."""
        return len(self.sizes.up_to(size)) - 1


@dataclass(frozen=True)
class Grid:
    axes: tuple[Axis, ...]  # the batch comes first

    def __post_init__(self) -> None:
        require_small_enough({axis.name: axis.sizes for axis in self.axes})

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(axis.name for axis in self.axes)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis.sizes) for axis in self.axes)

    @cached_property
    def coordinates(self) -> dict[str, Array]:
        """Each axis's sizes, in an array that broadcasts against the others'."""
        return dict(zip(self.names, np.ix_(*(axis.sizes.array() for axis in self.axes)), strict=True))

    @cached_property
    def everything(self) -> SizeSet:
        return SizeSet(range(1, math.prod(self.shape) + 1))

    @property
    def example_lengths(self) -> dict[str, int]:
        return {axis.name: axis.example for axis in self.axes[1:]}

    @property
    def example_point(self) -> dict[str, int]:
        """Its batch size need not be one of the grid's."""
        return {axis.name: axis.example for axis in self.axes}

    @cached_property
    def at_example_lengths(self) -> SizeSet:
        """Every batch size, at the example's other lengths."""
        return self.box({name: [length] for name, length in self.example_lengths.items()})

    def axis(self, name: str) -> Axis:
        return self.axes[self.names.index(name)]

    def mask(self, points: SizeSet) -> Mask:
        return to_mask(points, math.prod(self.shape)).reshape(self.shape)

    def points(self, mask: Any) -> SizeSet:
        """`mask` may be anything that broadcasts to the grid's shape."""
        if np.all(mask):
            return self.everything
        return from_mask(np.broadcast_to(mask, self.shape).ravel())

    def box(self, sizes: Mapping[str, Iterable[int]]) -> SizeSet:
        """The points that have one of the given sizes on each of these axes."""
        mask: Any = True
        for name, wanted in sizes.items():
            mask = mask & np.isin(self.coordinates[name], SizeSet(wanted).array())
        return self.points(mask)

    def number(self, point: Point) -> int:
        """0 for a point outside the grid."""
        if any(point[axis.name] not in axis.sizes for axis in self.axes):
            return 0
        positions = [axis.position(point[axis.name]) for axis in self.axes]
        return int(np.ravel_multi_index(positions, self.shape)) + 1

    def point(self, number: int) -> dict[str, int]:
        positions = np.unravel_index(number - 1, self.shape)
        return {name: int(self.coordinates[name].flat[at]) for name, at in zip(self.names, positions, strict=True)}

    def sizes_on(self, name: str, points: SizeSet) -> SizeSet:
        """The sizes that one axis has among these points."""
        others = tuple(dim for dim, other in enumerate(self.names) if other != name)
        return SizeSet(self.coordinates[name].ravel()[self.mask(points).any(others)])

    def along(self, name: str, through: Point) -> SizeSet:
        """Return the points that differ from `through` on the named axis alone."""
        return self.box({other: [size] for other, size in through.items() if other != name})

    def axes_behind(self, points: SizeSet, among: SizeSet) -> tuple[str, ...]:
        """The axes along which some step leads from one of `points` to another of `among` that is not."""
        inside, outside = self.mask(points), self.mask(among - points)
        return tuple(name for dim, name in enumerate(self.names) if (inside.any(dim) & outside.any(dim)).any())

    def far_ends(self, points: SizeSet) -> list[int]:
        """For each axis besides the batch, the first of these points that has the longest length on it."""
        return [(points & self.box({name: [self.sizes_on(name, points).last]})).first for name in self.names[1:]]

    def nearest(self, points: SizeSet, target: Point) -> dict[str, int]:
        """The one of these points that is closest to `target` on its first axis, then on its second, and so on."""
        for name, size in target.items():
            sizes = self.sizes_on(name, points).array()
            points &= self.box({name: [int(sizes[np.abs(sizes - size).argmin()])]})
        return self.point(points.first)


def require_small_enough(sizes: Mapping[str, SizeSet]) -> None:
    count = math.prod(map(len, sizes.values()))
    if count > LARGEST:
        product = " by ".join(f"{len(each):,} of {name}" for name, each in sizes.items())
        raise UsageError(
            f"the grid has {count:,} points ({product}), which {PAST_THE_LIMIT}: pass fewer "
            "batch sizes, a range with a step, or one name for dimensions that are always equal"
        )


def spell(size: int, lengths: Lengths = ()) -> str:
    return spell_point({BATCH_AXIS: size, **dict(lengths)})


def spell_point(point: Point) -> str:
    """As in "batch 2, side 64"."""
    return ", ".join(f"{name} {size}" for name, size in point.items())
