"""The axes that vary in a loader's data, the batches that show each length, and the lengths that a batch may have."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ...core import tree
from ...core.policy import Policy
from ...grid import BATCH_AXIS, Grid
from ...sizes import Array, Mask, SizeSet
from .data import Data
from .extremes import Shapes
from .samples import LoaderRaised

Place = tuple[tree.Path, int]  # a tensor of the batch, and one of its dimensions
_IMAGE_RANK = 4


@dataclass(frozen=True)
class Varying:
    data: Data
    places: dict[str, list[Place]]  # of each axis; they are equal in every sample
    samples: list[Any]  # their indices
    lengths: Array  # a row for each sample, and a column for each axis
    is_regular: bool = True  # no Python number in a batch follows the lengths

    @property
    def sizes(self) -> dict[str, SizeSet]:
        """From the shortest to the longest, in the steps that the data takes: a collate function may pad to 8."""
        found = {}
        for name, column in zip(self.places, self.lengths.T, strict=True):
            step = int(np.gcd.reduce(column - column.min()))
            found[name] = SizeSet(range(int(column.min()), int(column.max()) + 1, step))
        return found

    def batch_near(self, size: int, lengths: Mapping[str, int]) -> Any:
        """Return a batch of the loader's own samples that is as long as it can be, with no axis longer than asked."""
        wanted = np.array([lengths[name] for name in self.places])
        rows = self.at_hand
        excess = np.maximum(self.lengths[rows] - wanted, 0).sum(1)
        rows = rows[excess == excess.min()]
        rows = rows[np.argsort(-self.lengths[rows].sum(1), kind="stable")]
        longest = rows[self.lengths[rows].argmax(0)]  # on each axis
        rows = np.array(list(dict.fromkeys([*longest.tolist(), *rows[:size].tolist()])))
        with contextlib.suppress(LoaderRaised):  # it may take only samples of one length together
            return self._batch(rows, size)
        return self._batch(rows[(self.lengths[rows] == self.lengths[rows[0]]).all(1)], size)

    def _batch(self, rows: Array, size: int) -> Any:
        chosen = itertools.islice(itertools.cycle(rows[:size].tolist()), size)
        return self.data.samples.batch([self.samples[row] for row in chosen])

    @cached_property
    def at_hand(self) -> Array:
        """The rows of the samples that can be had again. Extreme ones, which have their own runs, come last."""
        is_stream = self.data.samples.is_stream
        suspects = {pick.suspects[0] for pick in self.data.picks}
        rows = [row for row, index in enumerate(self.samples) if not is_stream or index in self.data.samples.kept]
        return np.array(sorted(rows, key=lambda row: self.samples[row] in suspects))

    def reachable(self, grid: Grid, policy: Policy) -> SizeSet:
        """Return the points that the loader's batches are likely to have.

        A batch is as long as its longest sample, so a large one is never short.
        """
        sizes = grid.coordinates[BATCH_AXIS]
        mask: Any = True
        for column, name in enumerate(self.places):
            shortest, longest = self._bounds(sizes.ravel(), column, policy)
            along = grid.coordinates[name]
            mask = mask & (along >= shortest.reshape(sizes.shape)) & (along <= longest.reshape(sizes.shape))
        # A target that is longer than its audio is no batch of this loader's.
        return grid.points(mask) & self.real(grid) if len(self.places) > 1 else grid.points(mask)

    def real(self, grid: Grid) -> SizeSet:
        """Return the points at which the samples at hand make a batch that the loader may yield."""
        alone = self._marked(grid, self.lengths[self.at_hand])
        mixed = alone | np.logical_and.reduce([_at_or_above(alone, dim) for dim in range(alone.ndim)])
        mask = np.where(grid.coordinates[BATCH_AXIS] >= len(self.places), mixed, alone)
        for size, own in self._own_batches.items():
            if size in grid.axes[0].sizes:
                mask[grid.axes[0].position(size)] &= self._marked(grid, np.array(own))
        return grid.points(mask)

    def _marked(self, grid: Grid, lengths: Array) -> Mask:
        """Return a mask over the axes besides the batch, in which these lengths are set."""
        mask = np.zeros(grid.shape[1:], bool)
        columns = zip(self.places, lengths.T, strict=True)
        mask[tuple(np.searchsorted(grid.coordinates[name].ravel(), column) for name, column in columns)] = True
        return mask

    def _bounds(self, sizes: Array, column: int, policy: Policy) -> tuple[Array, Array]:
        ordered = np.sort(self.lengths[:, column])
        # The chance that all of n samples are among the shortest k is about (k / count) ** n.
        shortest = ordered[np.ceil(len(ordered) * policy.least_chance ** (1 / sizes)).astype(int) - 1]
        longest = np.full(sizes.shape, ordered[-1])
        if not self._own_batches:
            return shortest, longest
        for position, size in enumerate(sizes.tolist()):
            if size in self.data.order.sizes:
                own = [lengths[column] for lengths in self._own_batches.get(size, ())]
                shortest[position], longest[position] = min(own, default=1), max(own, default=0)
        return shortest, longest

    @cached_property
    def _own_batches(self) -> dict[int, list[Array]]:
        """By size, the lengths of the batches that the loader is known to yield."""
        if self.data.order.is_free:
            return {}
        rows = {index: row for row, index in enumerate(self.samples)}
        found: dict[int, list[Array]] = {}
        for batch in self.data.order.batches_within(rows):
            found.setdefault(len(batch), []).append(self.lengths[[rows[index] for index in batch]].max(0))
        return found


def _at_or_above(seen: Mask, dim: int) -> Mask:
    """Return the lengths at which some sample fits, and is just as long on this axis."""
    for other in range(seen.ndim):
        seen = seen if other == dim else np.logical_or.accumulate(seen, other)
    return seen


def varying(data: Data, policy: Policy) -> Varying | None:
    """Return the axes whose lengths vary in a loader's data.

    None if no length varies, or if it is not plain how a batch comes by its lengths.
    """
    usual = next((shapes for shapes, samples in data.shapes.items() if data.pool[0] in samples), ())
    places = _places(usual)
    samples, rows = list[Any](), list[list[int]]()
    for shapes, indices in data.shapes.items():
        lengths = [length for _, shape in shapes for length in shape]
        if _places(shapes) == places and all(lengths):
            samples += indices
            rows += [lengths] * len(indices)
    columns: dict[tuple[int, ...], list[Place]] = {}
    for place, column in zip(places, zip(*rows, strict=True), strict=False):
        if len(set(column)) > 1:
            columns.setdefault(column, []).append(place)
    if not 0 < len(columns) <= policy.most_loader_axes:
        return None
    groups = list(columns.values())
    found = Varying(data, dict(zip(_names(groups, dict(usual)), groups, strict=True)), samples, np.array([*columns]).T)
    return _tried_out(found)


def _places(shapes: Shapes) -> list[Place]:
    return [(path, dim) for path, shape in shapes for dim in range(len(shape))]


def _names(groups: list[list[Place]], shapes: dict[tree.Path, tuple[int, ...]]) -> list[str]:
    names: dict[int | None, str] = {}
    for path, shape in shapes.items():
        last_two = [(path, dim) for dim in range(len(shape))][-2:]
        owners = [next((at for at, group in enumerate(groups) if place in group), None) for place in last_two]
        if len(shape) >= _IMAGE_RANK and None not in owners and not names:
            names = {owners[0]: "side"} if owners[0] == owners[1] else {owners[0]: "height", owners[1]: "width"}
    plain = iter(("length", *(f"length{number}" for number in range(2, len(groups) + 1))))
    return [names.get(at) or next(plain) for at in range(len(groups))]


def _tried_out(found: Varying) -> Varying | None:
    """Collate the shortest and the longest sample, apart and together. None unless that pads to the longest."""
    rows = found.at_hand
    if not len(rows):
        return None
    totals = found.lengths[rows].sum(1)
    ends = rows[[totals.argmin(), totals.argmax()]]

    def collated(*chosen: int) -> dict[tree.Path, Any]:
        return dict(tree.leaves(found.data.samples.batch([found.samples[row] for row in chosen])))

    try:
        short, long = map(collated, ends)
    except LoaderRaised:
        return None
    if not all(path in short for group in found.places.values() for path, _ in group):
        return None
    with contextlib.suppress(LoaderRaised):  # it may take only samples of one length together
        both = collated(*ends)
        lengths = [both[path].shape[dim] if path in both else 0 for (path, dim), *_ in found.places.values()]
        if lengths != found.lengths[ends].max(0).tolist():
            return None
    numbers = [path for path, leaf in short.items() if isinstance(leaf, (int, float))]
    return replace(found, is_regular=all(short[path] == long.get(path) for path in numbers))
