"""Make batches of a loader's own samples, with its own collate function."""

from __future__ import annotations

import contextlib
import copy
import numbers
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...core import tree
from ...core.code import raised_at
from ...errors import UsageError, describe
from ...isolate import machine, settings
from ...isolate.draws import DrawWatch, Stream
from . import sample_files
from .child import raise_if_forked
from .copies import Parts
from .reader import Reader


class LoaderRaised(UsageError):
    """The data set or the collate function raised."""

    def __init__(self, doing: str, error: BaseException) -> None:
        super().__init__(f"the loader raises in {doing}: {describe(error)}")
        self.location = raised_at(error)
        self.text = f"{describe(error)} (in {doing})"
        self.error_type = next(kind for kind in type(error).__mro__ if "<locals>" not in kind.__qualname__)

    def __reduce__(self) -> tuple[Any, ...]:
        return LoaderRaised.__new__, (LoaderRaised, *self.args), vars(self)


@dataclass
class Samples:
    """What reading has learnt of a loader's samples, and a way to make batches of them."""

    is_stream: bool = False  # its samples cannot be read again, so they must have been kept
    makes_batches: bool = False  # `__getitems__` returns a whole batch, and not a list of samples
    kept: dict[Any, Any] = field(default_factory=dict)  # a random transform would give another sample next time
    reader: Reader | None = None

    def connect(self, loader: Any) -> None:
        """Start the reader that makes batches.

        Batches come from a fresh copy of the data set, since reading may have changed a sample in place.
        """
        self.reader = Reader(loader, lambda parts, _: Fetcher(parts, replace(self, kept=dict(self.kept))).answer)

    def batch(self, indices: Sequence[Any], seed: int = 0) -> Any:
        """Return the batch of these samples, which is the same each time. `seed` is for the collate function."""
        assert self.reader is not None
        return self.reader.call("batch", indices, seed)

    def streams_used(self, indices: Sequence[Any]) -> frozenset[Stream]:
        """Return the generators that the collate function draws from, for these samples."""
        assert self.reader is not None
        return self.reader.call("streams_used", indices)

    def files_of(self, index: Any) -> tuple[str, ...]:
        """Return the files that a sample comes from, if its data set lists them."""
        assert self.reader is not None
        return () if self.is_stream else self.reader.call("files_of", index)


class Fetcher:
    """Calls the data set and the collate function. It lives in a `Reader`."""

    def __init__(self, parts: Parts, samples: Samples) -> None:
        self.dataset, self.collate, self.samples = parts.dataset, parts.collate, samples
        self.as_a_worker = parts.as_a_worker

    def makes_batches(self, indices: Sequence[Any]) -> bool:
        """See what `__getitems__` gives for the first two of these samples that can be read."""
        readable = []
        for index in indices:
            with contextlib.suppress(LoaderRaised):
                if not _is_list_of(self._get_items([index]), 1):
                    return True
                readable.append(index)
            if len(readable) == 2:  # a list of one may also be a batch with one part
                with contextlib.suppress(LoaderRaised):
                    return not _is_list_of(self._get_items(readable), 2)
                break
        return False

    def _get_items(self, indices: Sequence[Any]) -> Any:
        what = f"sample {indices[0]}" if len(indices) == 1 else f"a batch of {len(indices)}"
        with _blaming_the_loader(f"reading {what}"), self.as_a_worker():
            return self.dataset.__getitems__(list(indices))

    def read(self, index: Any) -> Any:
        """Return one sample. From a data set that makes whole batches, it is such a batch of one."""
        if getattr(self.dataset, "__getitems__", None):
            fetched = self._get_items([index])
            return fetched if self.samples.makes_batches else fetched[0]
        with _blaming_the_loader(f"reading sample {index}"), self.as_a_worker():
            return self.dataset[index]

    def alone(self, sample: Any) -> Any:
        """Return a batch of this one sample, to be measured; None if the collate function raises."""
        own = tree.map_leaves(_own, sample)
        try:
            with _blaming_the_loader("collating one sample"):
                return self.collate(own if self.samples.makes_batches else [own])
        except LoaderRaised:
            return None

    def answer(self, method: str, *args: Any) -> Any:
        with settings.generators_restored():
            return getattr(self, method)(*args)

    def batch(self, indices: Sequence[Any], seed: int) -> Any:
        fetched = tree.map_leaves(_own, self._fetch(indices))
        settings.seed(seed or len(indices))
        with _blaming_the_loader(f"collating a batch of {len(indices)}"):
            return self.collate(fetched)

    def streams_used(self, indices: Sequence[Any]) -> frozenset[Stream]:
        if self.collate is default_collate:
            return frozenset()
        self._fetch(indices)  # first, since that seeds the generators for each sample
        settings.seed(1)
        watch, state = DrawWatch(), torch.get_rng_state()
        self.batch(indices, 1)
        return watch.used() | (set() if torch.equal(state, torch.get_rng_state()) else {Stream.TORCH})

    def files_of(self, index: Any) -> tuple[str, ...]:
        return sample_files.files_of(self.dataset, index)

    def _fetch(self, indices: Sequence[Any]) -> Any:
        """Return what torch would give the collate function."""
        if self.samples.makes_batches:
            settings.seed(_seed_for(list(indices)))
            return self._whole_batch(indices)
        for index in indices:
            if index not in self.samples.kept:
                settings.seed(_seed_for(index))
                self.samples.kept[index] = self.read(index)
        return [self.samples.kept[index] for index in indices]

    def _whole_batch(self, indices: Sequence[Any]) -> Any:
        """Fetch a batch from a data set that makes whole ones.

        Our batches repeat samples and leave their order, which a store such as HDF5 refuses. Then each sample is
        fetched once and in order, and the rows are arranged afterwards.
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
    """Return a batch of `count` rows, with these rows in their place."""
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
    except machine.failures() as error:
        raise_if_forked(error)
        machine.raise_unless_users(error)
        raise LoaderRaised(doing, error) from error


def _is_list_of(fetched: Any, count: int) -> bool:
    return isinstance(fetched, list) and len(fetched) == count


def _seed_for(key: Any) -> int:
    return zlib.crc32(repr(key).encode())


def _own(_: tree.Path, leaf: Any) -> Any:
    """Return a copy of one part of a sample.

    A collate function may write to its samples, or hand them on as they are.
    """
    return leaf.clone() if hasattr(leaf, "clone") else copy.copy(leaf)
