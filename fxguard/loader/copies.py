"""Copies of a loader's parts, so that reading them leaves the loader's own as they were."""

from __future__ import annotations

import contextlib
import copy
import multiprocessing.queues
import queue
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ..errors import UsageError
from ..run.copier import Copier

_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
_USED_UP = (Iterator, queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue)
_ADVICE = "Pass one batch as the example, and the sizes as batch, such as batch=range(1, 65)"


class Unreadable(UsageError):
    """The sizes that a loader yields cannot be known."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"the loader's batch sizes cannot be known: {reason}. {_ADVICE}")


@contextlib.contextmanager
def own_sampler(sampler: Any, dataset: Any) -> Iterator[Any]:
    copier = Copier(lambda tensor: tensor.detach().clone())
    copier.share(dataset)
    twin = copier.copy(sampler)
    if any(isinstance(value, _USED_UP) and copier.is_shared(value) for value in copier.originals()):
        raise Unreadable("its sampler can be read only once, and the run needs it")
    with copier.names.rebound():
        yield twin


def own_dataset(dataset: Any, is_stream: bool) -> Any:
    """A copy with its own random numbers, cursors and lists. The data itself is shared."""
    if is_stream and isinstance(dataset, Iterator) and not hasattr(dataset, "__dict__"):
        raise Unreadable("its data set can be read only once, and the run needs it")
    if not hasattr(dataset, "__dict__") or hasattr(dataset, "__del__"):  # a copy's would close the original's files
        return dataset
    twin = copy.copy(dataset)
    for name, value in vars(dataset).items():
        vars(twin)[name] = _own_part(value, is_stream)
    return twin


def _own_part(value: Any, is_stream: bool) -> Any:
    if isinstance(value, Dataset):
        return own_dataset(value, is_stream)
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if isinstance(value, _GENERATORS):
        return copy.deepcopy(value)
    if type(value) in (list, tuple) and value and isinstance(value[0], Dataset):  # as in a ConcatDataset
        return type(value)(_own_part(item, is_stream) for item in value)
    if is_stream and isinstance(value, _USED_UP):
        raise Unreadable("its data set draws on something that can be read only once, and the run needs it")
    return copy.copy(value) if type(value) in (list, dict, set, deque) else value
