"""Compare the rows of a loader's batches with their samples."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...contract.loader import OddBatch
from ...core import tree
from . import measures

_MOST_PER_SAMPLE = 4  # rows, as for several views of each image
_MOST_FORMS = 4  # of one field at one size; any two show that its shape varies
Shape = tuple[int, ...]


class RowCounts:
    def __init__(self) -> None:
        self._shapes: dict[tree.Path, dict[int, set[Shape]]] = {}  # of each field, by the number of samples
        self.batches = Counter[int]()

    def add(self, samples: int, batch: Any) -> None:
        self.batches[samples] += 1
        for path, leaf in tree.leaves(batch):
            if isinstance(leaf, (torch.Tensor, np.ndarray)) and not getattr(leaf, "is_nested", False):
                shapes = self._shapes.setdefault(path, {}).setdefault(samples, set())
                if len({shape[:1] for shape in shapes}) < _MOST_FORMS and all(s[:1] != leaf.shape[:1] for s in shapes):
                    shapes.add(tuple(leaf.shape))

    def odd_batches(self) -> Iterator[OddBatch]:
        """Yield one for each size at which a field loses its rows for each sample."""
        fields = {path: usual for path, by_size in self._shapes.items() if (usual := self._usual(by_size))}
        for size in sorted(self.batches):
            odd = {path: rows for path in fields if (rows := self._odd_rows(path, size, fields[path][1])) is not None}
            for path, rows in odd.items():
                usual_size, per_sample = fields[path]
                may_be_no_batch = rows == usual_size * per_sample  # a length of its own that equals the batch size
                if not may_be_no_batch or (len(odd) == len(fields) and rows > size * per_sample):
                    yield OddBatch(size, measures.name(path), rows, per_sample)
                    break

    def _usual(self, by_size: dict[int, set[Shape]]) -> tuple[int, int] | None:
        """Return the size of most batches in which a field has whole rows for each sample, and their number."""
        votes = Counter[int]()
        sizes: dict[int, int] = {}
        for size, shapes in sorted(by_size.items(), key=lambda item: (self.batches[item[0]], item[0])):
            shape, *others = shapes
            if not others and shape and size > 1 and shape[0] % size == 0 and 0 < shape[0] <= _MOST_PER_SAMPLE * size:
                votes[shape[0] // size] += self.batches[size]
                sizes[shape[0] // size] = size
        per_sample, count = max(votes.items(), key=lambda item: item[1], default=(0, 0))
        return (sizes[per_sample], per_sample) if 2 * count >= self.batches.total() else None

    def _odd_rows(self, path: tree.Path, size: int, per_sample: int) -> int | None:
        """A field that has its samples on a later axis at every size, as one with time first, is not odd."""
        by_size = self._shapes[path]
        if size not in by_size or any(shape[:1] == (size * per_sample,) for shape in by_size[size]):
            return None
        if all(count in shape[1:] for count, shapes in by_size.items() for shape in shapes):
            return None
        shape = min(by_size[size])
        return shape[0] if shape else 0
