"""Make batches of a loader's own samples, with its own collate function."""

from __future__ import annotations

import contextlib
import copy
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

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
        # Whether `__getitems__` returns a whole batch, and not a list of samples. The first read tells.
        self._makes_batches: bool | None = None

    def read(self, index: Any) -> Any:
        """One sample. From a data set that makes whole batches, it is such a batch of one."""
        with _blaming_the_loader(f"reading sample {index}"):
            if not getattr(self.dataset, "__getitems__", None):
                return self.dataset[index]
            fetched = self.dataset.__getitems__([index])
            if self._makes_batches is None:
                is_samples = _is_list_of(fetched, 1) and _is_list_of(self.dataset.__getitems__([index, index]), 2)
                self._makes_batches = not is_samples
            return fetched if self._makes_batches else fetched[0]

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
            with _blaming_the_loader(f"reading a batch of {len(indices)}"):
                return self.dataset.__getitems__(list(indices))
        for index in indices:
            if index not in self.kept:
                settings.seed(_seed_for(index))
                self.kept[index] = self.read(index)
        return [self.kept[index] for index in indices]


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
