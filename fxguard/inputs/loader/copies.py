"""Copies of a loader's parts, so that reading them leaves the loader's own as they were."""

from __future__ import annotations

import contextlib
import io
import math
import queue
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ...core import private
from ...errors import UsageError
from ...isolate import channels
from ...isolate.copier import CONTAINERS, Copier
from ...isolate.weights import Weights

_MOST_ITEMS = 1000  # a longer container holds data, and not the parts of a data set
_ADVICE = "Pass one batch as the example, and the sizes as batch, such as batch=range(1, 65)"


class Unreadable(UsageError):
    """The sizes that a loader yields cannot be known."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the loader's batch sizes cannot be known: {reason}. {_ADVICE}")
        self.reason = reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Unreadable, (self.reason,)


class Unconfinable(UsageError):
    def __init__(self, refusal: str) -> None:
        super().__init__(f"the loader cannot be read without a trace, since {refusal}. {_ADVICE}")


class Parts(NamedTuple):
    dataset: Any
    collate: Any
    sampler: Any  # of batches
    bound: Callable[[], contextlib.AbstractContextManager[None]]  # binds the globals that they use to copies
    as_a_worker: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext  # to read a sample


def parts_for_a_child(loader: Any) -> Parts | None:
    """Return a loader's parts for use in a forked process.

    None if they would not work there. Raises Unreadable if reading them would use something up.
    """
    copier = _ForAChild()
    dataset = copier.copy(loader.dataset)
    if isinstance(dataset, IterableDataset) and copier.reaches_what_is_used_up:
        raise Unreadable("its data set draws on something that can be read only once, and the run needs it")
    collate = copier.copy(loader.collate_fn)
    copier.reaches_what_is_used_up = False
    sampler = copier.copy(loader.batch_sampler)
    if copier.reaches_what_is_used_up:
        raise Unreadable("its sampler can be read only once, and the run needs it")
    needs_its_threads = copier.names.uses_threads and not loader.num_workers  # a child would have none of them
    if needs_its_threads or copier.has_tensors_on_a_device:
        return None
    parts = Parts(dataset, collate, sampler, copier.names.rebound)
    return parts._replace(as_a_worker=_Worker(loader, dataset).at_work) if loader.num_workers else parts


class _Worker:
    """Lets a data set take the child for the first of its loader's workers."""

    def __init__(self, loader: Any, dataset: Any) -> None:
        self.count, self.dataset, self.start = loader.num_workers, dataset, loader.worker_init_fn

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        with private.as_first_worker(self.dataset, self.count):
            if self.start:
                self.start(0)
                self.start = None
            yield


def parts_for_this_process(loader: Any, weights: Weights) -> Parts:
    """Return whole copies of a loader's parts. Large tensors are lent, so use them inside `weights.guarded`."""
    copier = _ForThisProcess(weights.substitute)
    parts = map(copier.copy, (loader.dataset, loader.collate_fn, loader.batch_sampler))
    return Parts(next(parts), next(parts), next(parts), copier.names.rebound)


class _ForAChild(Copier):
    """The fork will copy the data and the open files. What leads to another process is still replaced here."""

    most_data_items = _MOST_ITEMS

    def __init__(self) -> None:
        super().__init__(self._note)
        self.has_tensors_on_a_device = self.reaches_what_is_used_up = False

    def _note(self, tensor: torch.Tensor) -> torch.Tensor:
        self.has_tensors_on_a_device |= tensor.device.type != "cpu"
        return tensor

    def _convert(self, value: Any) -> Any:
        is_data = type(value) is np.ndarray or (type(value) in CONTAINERS and len(value) > _MOST_ITEMS)
        return value if is_data else super()._convert(value)

    def _array(self, array: Any) -> Any:
        return array

    def _channel(self, value: Any) -> Any:
        is_queue = isinstance(value, queue.Queue) or type(value).__module__ in channels.QUEUES
        is_file = issubclass(type(value), io.IOBase)
        self.reaches_what_is_used_up |= is_queue or (is_file and not value.closed and not value.seekable())
        return value if is_file or type(value).__module__ == "sqlite3" else super()._channel(value)

    def _in_place_of(self, value: Any) -> Any:
        self.reaches_what_is_used_up |= issubclass(type(value), Iterator)
        return value


class _ForThisProcess(Copier):
    most_data_items = math.inf
    most_data_bytes = 2**31

    def _channel(self, value: Any) -> Any:
        """Share a database, since a data set only reads it, and treat any other channel as usual."""
        return value if type(value).__module__ == "sqlite3" else super()._channel(value)
