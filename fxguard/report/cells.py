"""An axis of one of the page's pictures, cut into cells."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ..sizes import Array, SizeSet

T = TypeVar("T")


@dataclass(frozen=True)
class Side:
    name: str
    sizes: Array
    edges: Array  # the positions among the sizes at which cells start, and their end

    @staticmethod
    def of(name: str, sizes: SizeSet, most: int, single: int, wide: int) -> Side:
        """A cell for each size, up to `most`. Past that the `single` smallest keep theirs, and `wide` hold the rest."""
        count = len(sizes)
        edges = np.arange(count + 1)
        if count > most:
            widening = np.geomspace(single, count, wide + 1).round().astype(int)
            edges = np.unique(np.concatenate([np.arange(single), widening]))
        return Side(name, sizes.array(), edges)

    def __len__(self) -> int:
        return len(self.edges) - 1

    @property
    def is_binned(self) -> bool:
        return len(self) < len(self.sizes)

    def extent(self, start: int, stop: int) -> str:
        low, high = self.sizes[self.edges[start]], self.sizes[self.edges[stop] - 1]
        return f"{self.name} {low}" if low == high else f"{self.name} {low} to {high}"

    def ticks(self, most: int) -> list[tuple[float, str]]:
        """Labels, each with its position in percent."""
        cells = np.unique(np.linspace(0, len(self) - 1, min(most, len(self))).round().astype(int)).tolist()
        labels = [self.sizes[-1] if cell == len(self) - 1 else self.sizes[self.edges[cell]] for cell in cells]
        return [(100 * (cell + 0.5) / len(self), f"{label:,}") for cell, label in zip(cells, labels, strict=True)]


class Fill(enum.IntEnum):
    """How many of a cell's sizes are in a set."""

    NONE = 0
    SOME = 1
    ALL = 2


def fills(counts: Array, totals: Array) -> Array:
    """The `Fill` of each cell."""
    return np.select([counts == totals, counts > 0], [Fill.ALL, Fill.SOME], Fill.NONE)


def runs(items: Iterable[T]) -> Iterator[tuple[T, int, int]]:
    """Each item that is repeated in a row, with where that starts and stops."""
    start = 0
    for item, same in itertools.groupby(items):
        stop = start + len(list(same))
        yield item, start, stop
        start = stop
