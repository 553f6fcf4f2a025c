"""Copies of a loader's parts, so that reading them leaves the loader's own as they were."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing.queues
import queue
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from ..errors import UsageError
from ..run.copier import Copier

_MOST_ITEMS = 1000  # a longer container holds data, and its items are shared
_USED_UP = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
_ADVICE = "Pass one batch as the example, and the sizes as batch, such as batch=range(1, 65)"


class Unreadable(UsageError):
    """The sizes that a loader yields cannot be known."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the loader's batch sizes cannot be known: {reason}. {_ADVICE}")


class Parts(NamedTuple):
    dataset: Any
    collate: Any
    bound: Callable[[], contextlib.AbstractContextManager[None]]  # binds the globals that they use to copies


def own_parts(loader: Any) -> Parts:
    """With their own random numbers, cursors and caches."""
    copier = _SharingData(lambda tensor: tensor)
    dataset = copier.copy(loader.dataset)
    if isinstance(dataset, IterableDataset) and _shares_what_is_used_up(copier):
        raise Unreadable("its data set draws on something that can be read only once, and the run needs it")
    return Parts(dataset, copier.copy(loader.collate_fn), copier.names.rebound)


@contextlib.contextmanager
def own_sampler(sampler: Any, dataset: Any) -> Iterator[Any]:
    copier = Copier(lambda tensor: tensor.detach().clone())
    copier.share(dataset)
    twin = copier.copy(sampler)
    if _shares_what_is_used_up(copier):
        raise Unreadable("its sampler can be read only once, and the run needs it")
    with copier.names.rebound():
        yield twin


def _shares_what_is_used_up(copier: Copier) -> bool:
    return any(isinstance(value, _USED_UP) and copier.is_shared(value) for value in copier.originals())


class _SharingData(Copier):
    """It copies data sets too, but not the tensors, arrays and long lists in them."""

    too_large = (np.memmap,)

    def _convert(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value
        if type(value) in (list, tuple, dict, set, deque) and len(value) > _MOST_ITEMS:
            return copy.copy(value)
        return super()._convert(value)
