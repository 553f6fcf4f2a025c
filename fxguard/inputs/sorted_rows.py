"""Tell whether the example's rows are sorted. A model may rely on that, as `pack_padded_sequence` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def is_sorted_tensor(tensor: Tensor, axis: int) -> bool:
    """Whether the rows are sorted by their one value, or by the length that is not padding."""
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    if tensor.is_meta or not is_dense or tensor.is_complex() or not tensor.numel():
        return False
    rows = tensor.detach().movedim(axis, 0).reshape(tensor.shape[axis], -1)
    if rows.shape[1] == 1:
        return _is_monotonic(rows.flatten().tolist())
    padding = rows[-1, -1]  # if the longest row is first, the last one ends in padding
    lengths = (rows != padding).sum(1).tolist()
    can_be_padding = not tensor.is_floating_point() or bool(padding == padding.round())
    return can_be_padding and _is_monotonic(lengths) and lengths[0] > lengths[-1]


def is_sorted_list(items: Sequence[Any]) -> bool:
    """Whether a list with one item per sample is sorted: numbers by their value, and tensors by their length."""
    if all(isinstance(item, (int, float)) for item in items):
        return _is_monotonic(list(items))
    return all(isinstance(item, Tensor) and item.dim() for item in items) and _is_monotonic(list(map(len, items)))


def sorted_like(values: Tensor, original: Tensor) -> Tensor:
    """Return one value for each row, in the direction in which the original's are sorted."""
    first, last = original.flatten()[[0, -1]].tolist()
    return values.flatten().sort(descending=first > last).values.view(values.shape)


def _is_monotonic(keys: list[float]) -> bool:
    return keys[0] != keys[-1] and keys in (sorted(keys), sorted(keys, reverse=True))
