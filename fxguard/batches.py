"""The sizes to check: as the user asks for them, and as each replica sees them."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .errors import UsageError, UsageTypeError
from .sizes import Array, SizeSet, require_within_limit

#: Steps in their order, as sizes, each with the number of steps in a row that have it.
Runs = tuple[tuple[int, int], ...]


def runs_of(sizes: Iterable[int]) -> Runs:
    return tuple((size, len(list(same))) for size, same in itertools.groupby(sizes))


def steps_in(runs: Runs) -> int:
    return sum(count for _, count in runs)


def share_read(read: int, total: int | None) -> str:
    """Return in words how much of a loader's data was read. `total` is None if its end was not seen."""
    if total is None:
        return "the loader's first sample" if read == 1 else f"the loader's first {read:,} samples"
    if read == total:
        return f"all {read:,} of the loader's samples" if read > 1 else "the loader's one sample"
    percent = 100 * read // total
    return f"{read:,} of the loader's {total:,} samples ({percent or 'under 1'}%)"


@dataclass(frozen=True)
class Epoch:
    """One pass over a data set. Pass it as `batch` to check just the sizes that the pass produces.

    With `ranks` above 1 a `DistributedSampler` pads the data set and shares it out, and `batch_size` is per rank.
    """

    dataset_size: int
    batch_size: int
    drop_last: bool = False
    ranks: int = 1

    def __post_init__(self) -> None:
        for name in ("dataset_size", "batch_size", "ranks"):
            positive(getattr(self, name), name)

    @property
    def steps(self) -> tuple[int, ...]:
        """The size of the usual step, then that of the last step if it differs."""
        return tuple(size for size, _ in self.runs)

    @property
    def runs(self) -> Runs:
        """The same sizes, each with its number of steps."""
        whole, rest = divmod(-(-self.dataset_size // self.ranks), self.batch_size)
        usual = ((self.batch_size, whole),) if whole else ()
        return (*usual, (rest, 1)) if rest and not self.drop_last else usual


@dataclass(frozen=True)
class Batches:
    requested: SizeSet
    replicas: int = 1
    epoch: Epoch | None = None
    dim: int | None = 0  # the axis that DataParallel cuts and joins; None for a subclass with its own ways
    shares_statistics: bool = False  # layers that can count over all replicas are told to
    runs: Runs = ()  # the steps of each epoch, if they are known
    most_steps: int | None = None  # of the whole job

    @cached_property
    def _chunks(self) -> tuple[Array, Array, Array]:
        """Each requested size, with the first and last chunk that DataParallel cuts it into."""
        sizes = self.requested.array()
        full = -(-sizes // self.replicas)
        return sizes, full, (sizes - 1) % full + 1

    def using_more_than(self, replicas: int) -> SizeSet:
        """The requested sizes that are cut into more chunks than this. A short batch leaves some replicas idle."""
        sizes, full, _ = self._chunks
        return SizeSet(sizes[-(-sizes // full) > replicas])

    @cached_property
    def local(self) -> SizeSet:
        return self.requested if self.replicas == 1 else SizeSet(self._chunks[1]) | SizeSet(self._chunks[2])

    @property
    def first_and_last_chunk(self) -> tuple[Array, Array]:
        """For each requested size, where those two chunks stand among the `local` sizes."""
        local, (_, full, last) = self.local.array(), self._chunks
        return np.searchsorted(local, full), np.searchsorted(local, last)

    def containing(self, local: SizeSet) -> SizeSet:
        """The requested sizes that give some replica one of these sizes."""
        if self.replicas == 1 or not local:
            return local & self.requested
        sizes, full, last = self._chunks
        member = np.zeros(max(local.last, self.local.last) + 1, bool)
        member[local.array()] = True
        return SizeSet(sizes[member[full] | member[last]])


def positive(value: Any, name: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or getattr(value, "shape", ()) != ():
        raise UsageTypeError(f"{name} must be a whole number, got {value!r}")
    if operator.index(value) < 1:
        raise UsageError(f"{name} must be positive, got {value}: pass 1 or more")
    return operator.index(value)


def parse(batch: Any) -> tuple[SizeSet, Epoch | None]:
    if isinstance(batch, Epoch):
        return sizes_from(batch.steps, "batch", shown=batch), batch
    return sizes_from(batch, "batch"), None


def sizes_from(given: Any, name: str, shown: Any = None) -> SizeSet:
    """`name` is that of the argument, for an error."""
    if isinstance(given, (str, bytes)) or not (isinstance(given, Iterable) or hasattr(given, "__index__")):
        forms = (
            "a range, an iterable of sizes or a DataLoader" if name == "batch" else "a range or an iterable of sizes"
        )
        raise UsageTypeError(f"{name} must be a number, {forms}, got {given!r}")
    if not isinstance(given, Iterable) or getattr(given, "shape", None) == ():
        given = range(1, positive(given, name) + 1)
    if isinstance(given, range) and given and name != "batch":  # SizeSet's own errors speak of the batch
        for end in (given[0], given[-1]):
            _size(end, name)
    sizes = SizeSet(given if isinstance(given, (range, SizeSet)) else (_size(value, name) for value in given))
    if not sizes:
        raise UsageError(
            f"{name}={shown or given!r} is empty: pass at least one size, such as {name}=256 or {name}=range(1, 65)"
        )
    return sizes


def _size(value: Any, name: str) -> int:
    size = positive(value, f"each size in {name}")
    require_within_limit(size, name)  # at once, even in an endless iterable
    return size
