"""Name the file that a sample comes from, where its data set keeps a list of them."""

from __future__ import annotations

import bisect
import numbers
import os
import re
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

_FILE_NAME = re.compile(r"[^\n]*[^\s.]\.[A-Za-z]\w{0,7}")
_MOST_FILES = 2  # as an image and its mask
_MOST_WRAPPERS = 8


def files_of(dataset: Any, index: Any, depth: int = _MOST_WRAPPERS) -> tuple[str, ...]:
    """Return the files of one sample, or none if they are not known for certain. No sample is read."""
    if not depth or not isinstance(index, numbers.Integral) or not isinstance(dataset, Sized):
        return ()
    index = int(index)
    if not 0 <= index < len(dataset):
        return ()
    if isinstance(dataset, Subset):
        return files_of(dataset.dataset, int(dataset.indices[index]), depth - 1)
    if isinstance(dataset, ConcatDataset):
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        start = dataset.cumulative_sizes[part - 1] if part else 0
        return files_of(dataset.datasets[part], index - start, depth - 1)
    attributes = {**vars(type(dataset)), **getattr(dataset, "__dict__", {})}
    held = [value for value in attributes.values() if _has_length(value, len(dataset))]
    if any(map(_is_another_order, held)):  # the data set may look its samples up through that
        return ()
    names = [name for value in held for name in _names_in(value, index, depth)]
    return tuple(dict.fromkeys(names))[:_MOST_FILES]


def _has_length(value: Any, length: int) -> bool:
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return value.shape[:1] == (length,)
    is_known_kind = isinstance(value, (list, tuple, Dataset)) or hasattr(type(value), "iloc")
    return is_known_kind and isinstance(value, Sized) and len(value) == length


def _is_another_order(value: Any) -> bool:
    """Whether these are the numbers of the samples, shuffled."""
    is_a_vector = isinstance(value, (np.ndarray, torch.Tensor)) and value.ndim == 1
    items = value.tolist() if is_a_vector else value
    if not isinstance(items, (list, tuple)) or not all(isinstance(item, numbers.Integral) for item in items):
        return False
    in_order = list(range(len(items)))
    return list(items) != in_order and sorted(items) == in_order


def _names_in(table: Any, index: int, depth: int) -> Iterator[str]:
    """Yield the file names in one row of a list, an array, a data frame or an inner data set."""
    if isinstance(table, Dataset):
        yield from files_of(table, index, depth - 1)
        return
    row = table.iloc[index] if hasattr(table, "iloc") else table[index]
    if hasattr(row, "to_dict"):  # of a data frame
        row = row.to_dict()
    if isinstance(row, dict):
        row = list(row.values())
    for cell in row if isinstance(row, (list, tuple)) else [row]:
        if isinstance(cell, os.PathLike) or (isinstance(cell, str) and _FILE_NAME.fullmatch(cell)):
            yield str(os.fspath(cell))
