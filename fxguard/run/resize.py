"""Give inputs other lengths, so that token ids, masks, labels and lengths are still valid and still line up.

Every tensor takes the same evenly spaced positions of an axis, with both ends among them. So each value is one that
the example has, padding stays at its end, and a text keeps its first and its last token.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..core import tree
from ..core.tree import Inputs
from .example import take
from .stretch import Spans

_MOST_MOVE = 0.5  # of the way to the mean, for a value that is repeated
_WHOLE = (torch.int32, torch.int64)

_Place = tuple[tree.Path, int]  # a tensor, and one of its dimensions


def resized(inputs: Inputs, spans: Spans, lengths: Mapping[str, int]) -> Inputs:
    """`inputs` must be fresh, since the tensors that need no change are passed on."""
    tensors = {path: leaf for path, leaf in tree.leaves(inputs) if isinstance(leaf, Tensor)}
    for axis, length in lengths.items():
        places = [(path, dim) for path in spans for dim, span in spans[path].items() if span.axis == axis]
        if any(tensors[path].shape[dim] != length for path, dim in places):
            tensors = _along_one_axis(tensors, places, length)
    return tree.map_leaves(lambda path, leaf: tensors.get(path, leaf), inputs)


def _along_one_axis(tensors: dict[tree.Path, Tensor], places: list[_Place], length: int) -> dict[tree.Path, Tensor]:
    result = dict(tensors)
    readable = [(path, dim) for path, dim in places if not tensors[path].is_meta]
    whole = [(path, dim) for path, dim in readable if tensors[path].dtype in _WHOLE]
    from_the_end = any(_is_padded_in_front(tensors[path], dim) for path, dim in readable)
    for path, dim in places:
        if len(places) > 1 and (path, dim) in whole and _counts_positions(result[path], dim):
            result[path] = _positions(result[path], dim, length)
        else:
            result[path] = _resampled(result[path], dim, length, from_the_end)
    for path, dim in whole:
        result[path] = _with_labels(result[path], tensors[path], dim)
    old = max(tensors[path].shape[dim] for path, dim in places)
    for path in tensors.keys() - {path for path, _ in places}:
        result[path] = _still_within(tensors[path], old, length)
    return result


def _resampled(tensor: Tensor, dim: int, length: int, from_the_end: bool) -> Tensor:
    last = tensor.shape[dim] - 1
    index = torch.linspace(0, last, length, dtype=torch.float64, device="cpu").round().long()
    if length == 1 and from_the_end:
        index[0] = last
    is_repeat = torch.cat([index.new_zeros(1, dtype=torch.bool), index[1:] == index[:-1]])
    draws = torch.rand(length, generator=torch.Generator().manual_seed(dim), device="cpu")
    data = take(tensor.detach(), dim, index, _MOST_MOVE * draws * is_repeat if is_repeat.any() else None)
    return data.requires_grad_().clone() if tensor.requires_grad else data


def _is_padded_in_front(tensor: Tensor, dim: int) -> bool:
    """Whether this is a mask whose rows differ at the start, and agree at the end."""
    if tensor.dim() != 2 or len(tensor.unique()) != 2:
        return False
    return len(tensor.select(dim, 0).unique()) > len(tensor.select(dim, -1).unique())


def _counts_positions(tensor: Tensor, dim: int) -> bool:
    """As `position_ids` does."""
    rows = tensor.movedim(dim, -1)
    return rows.shape[-1] > 2 and bool((rows == torch.arange(rows.shape[-1], device=rows.device)).all())


def _positions(tensor: Tensor, dim: int, length: int) -> Tensor:
    count = torch.arange(length, dtype=tensor.dtype, device=tensor.device)
    return count.expand(*tensor.movedim(dim, -1).shape[:-1], length).movedim(-1, dim).contiguous()


def _with_labels(tensor: Tensor, original: Tensor, dim: int) -> Tensor:
    """A row that is left with only ignored labels, which are negative, gets one of its own labels back."""
    if not tensor.numel() or tensor.amax(dim).shape != original.amax(dim).shape:
        return tensor
    label = original.amax(dim, keepdim=True)
    return torch.where((tensor.amax(dim, keepdim=True) < 0) & (label >= 0), label, tensor)


def _still_within(tensor: Tensor, old: int, new: int) -> Tensor:
    """Whole numbers beside the axis may be the rows' lengths, or places in them. As classes they stay valid too."""
    if tensor.dtype not in _WHOLE or tensor.is_meta or not tensor.numel():
        return tensor
    low, high = map(int, tensor.aminmax())
    if low > 0 and high == old and tensor.dim() <= 1:
        return -(-tensor * new // old)
    if 0 <= low <= high < old:
        return tensor.clamp(max=max(new - 1, min(low, 1)))
    return tensor
