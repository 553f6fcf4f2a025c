"""Make batches of a loader's own samples, with its own collate function."""

from __future__ import annotations

import contextlib
import copy
import numbers
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..core import tree
from ..errors import UsageError, describe
from ..run import machine, settings
from ..run.locate import raised_at
from .copies import Parts


class LoaderRaised(UsageError):
    """The data set or the collate function raised."""

    def __init__(self, doing: str, error: Exception) -> None:
        super().__init__(f"the loader raises in {doing}: {describe(error)}")
        self.location = raised_at(error)
        self.text, self.error_type = f"{describe(error)} (in {doing})", type(error)


class Samples:
    def __init__(self, parts: Parts) -> None:
        """A stream's samples cannot be read again, so they must have been kept."""
        self.parts, self.dataset, self.collate = parts, parts.dataset, parts.collate
        self.kept: dict[Any, Any] = {}  # a random transform would give another sample next time
        self._makes_batches = False  # `__getitems__` returns a whole batch, and not a list of samples

    def learn_how_it_fetches(self, indices: Sequence[Any]) -> None:
        """See what `__getitems__` gives for the first two of these samples that can be read, if the data set has it."""
        if not getattr(self.dataset, "__getitems__", None):
            return
        readable = []
        for index in indices:
            with contextlib.suppress(LoaderRaised):
                if not _is_list_of(self._get_items([index]), 1):
                    self._makes_batches = True
                    return
                readable.append(index)
            if len(readable) == 2:  # a list of one may also be a batch with one part
                with contextlib.suppress(LoaderRaised):
                    self._makes_batches = not _is_list_of(self._get_items(readable), 2)
                return

    def _get_items(self, indices: Sequence[Any]) -> Any:
        what = f"sample {indices[0]}" if len(indices) == 1 else f"a batch of {len(indices)}"
        with _blaming_the_loader(f"reading {what}"):
            return self.dataset.__getitems__(list(indices))

    def read(self, index: Any) -> Any:
        """One sample. From a data set that makes whole batches, it is such a batch of one."""
        if getattr(self.dataset, "__getitems__", None):
            fetched = self._get_items([index])
            return fetched if self._makes_batches else fetched[0]
        with _blaming_the_loader(f"reading sample {index}"):
            return self.dataset[index]

    def alone(self, sample: Any) -> Any:
        """A batch of this one sample, to be measured; None if the collate function raises."""
        own = tree.map_leaves(_own, sample)
        try:
            return self.collate(own if self._makes_batches else [own])
        except Exception:
            return None

    def batch(self, indices: Sequence[Any]) -> Any:
        """The same each time."""
        with settings.generators_restored(), self.parts.bound():
            fetched = tree.map_leaves(_own, self._fetch(indices))
            settings.seed(len(indices))
            with _blaming_the_loader(f"collating a batch of {len(indices)}"):
                return self.collate(fetched)

    def _fetch(self, indices: Sequence[Any]) -> Any:
        """What torch would give the collate function."""
        if self._makes_batches:
            settings.seed(_seed_for(list(indices)))
            return self._whole_batch(indices)
        for index in indices:
            if index not in self.kept:
                settings.seed(_seed_for(index))
                self.kept[index] = self.read(index)
        return [self.kept[index] for index in indices]

    def _whole_batch(self, indices: Sequence[Any]) -> Any:
        """Our batches repeat samples and leave their order, which a store such as HDF5 refuses.

        Then each sample is fetched once and in order, and the rows are arranged afterwards.
        """
        try:
            return self._get_items(indices)
        except LoaderRaised:
            if not all(isinstance(index, numbers.Integral) for index in indices):
                raise
        distinct = sorted(set(indices))
        rows = [distinct.index(index) for index in indices]
        return _arranged(self._get_items(distinct), len(distinct), rows)


def _arranged(node: Any, count: int, rows: list[int]) -> Any:
    """A batch of `count` rows, with these rows in their place."""
    if isinstance(node, (torch.Tensor, np.ndarray)):
        return node[rows] if node.shape[:1] == (count,) else node
    items = tree.children(node)
    if items is None:
        return node
    if isinstance(node, list) and len(node) == count and not any(getattr(item, "ndim", 0) for item in node):
        return [node[row] for row in rows]  # such as a column of texts
    return tree.rebuild(node, [(key, _arranged(item, count, rows)) for key, item in items])


@contextlib.contextmanager
def _blaming_the_loader(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        machine.raise_if_machines(error)
        raise LoaderRaised(doing, error) from error


def _is_list_of(fetched: Any, count: int) -> bool:
    return isinstance(fetched, list) and len(fetched) == count


def _seed_for(key: Any) -> int:
    return zlib.crc32(repr(key).encode())


def _own(_: tree.Path, leaf: Any) -> Any:
    """A collate function may write to its samples, or hand them on as they are."""
    return leaf.clone() if hasattr(leaf, "clone") else copy.copy(leaf)
