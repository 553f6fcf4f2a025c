"""Make batches of a loader's own samples, with its own collate function."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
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

    def read(self, index: Any) -> Any:
        try:
            is_batched = getattr(self.dataset, "__getitems__", None)
            return self.dataset.__getitems__([index])[0] if is_batched else self.dataset[index]
        except Exception as error:
            machine.raise_if_machines(error)
            raise LoaderRaised(f"reading sample {index}", error) from error

    def alone(self, sample: Any) -> Any:
        """A batch of this one sample, to be measured; None if the collate function raises."""
        try:
            return self.collate([tree.map_leaves(_own, sample)])
        except Exception:
            return None

    def batch(self, indices: Sequence[Any]) -> Any:
        """The same each time."""
        with settings.generators_restored(), self.parts.bound():
            for index in indices:
                if index not in self.kept:
                    settings.seed(zlib.crc32(repr(index).encode()))
                    self.kept[index] = self.read(index)
            samples = [tree.map_leaves(_own, self.kept[index]) for index in indices]
            settings.seed(len(indices))
            try:
                return self.collate(samples)
            except Exception as error:
                machine.raise_if_machines(error)
                raise LoaderRaised(f"collating a batch of {len(indices)}", error) from error


def _own(_: tree.Path, leaf: Any) -> Any:
    """A collate function may write to its samples, or hand them on as they are."""
    return leaf.clone() if hasattr(leaf, "clone") else copy.copy(leaf)
