"""Give inputs other lengths, so that token ids, masks, labels and lengths are still valid and still line up.

Every tensor takes the same evenly spaced positions of an axis, with both ends among them. So each value is one that
the example has, padding stays at its end, and a text keeps its first and its last token.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core import tree
from ..core.tree import Inputs
from .axis_layout import AxisSpans
from .example import take

_MOST_MOVE = 0.5  # of the way to the mean, for a value that is repeated
_WHOLE = (torch.int32, torch.int64)
_MOST_PLACES = 2  # for each row, as the start and the end of an answer are

_Place = tuple[tree.Path, int]  # a tensor, and one of its dimensions


class _Holds(enum.Enum):
    """What a tensor that lacks an axis may say about it."""

    LENGTHS = enum.auto()  # of the rows, of which the longest fills the axis
    PLACES = enum.auto()  # along the axis; as classes they stay valid too
    LENGTHS_OR_PLACES = enum.auto()


@dataclass(frozen=True)
class _Axis:
    """What the example shows about one axis. A smaller batch of its rows might not show it."""

    beside: Mapping[tree.Path, _Holds]
    counts: Mapping[tree.Path, int]  # the tensors that count the positions, each with its first number
    is_padded_in_front: bool
    once: tuple[int, ...]  # the positions of tokens that each row has just once, such as an end mark


class Resizer:
    def __init__(self, example: Inputs, spans: AxisSpans, classes: Collection[tree.Path] = ()) -> None:
        """The tensors in `classes` are known to say nothing about any axis."""
        tensors = {path: leaf for path, leaf in _tensors(example).items() if not leaf.is_meta}
        self.axes: dict[str, _Axis] = {}
        others = {path: tensor for path, tensor in tensors.items() if not spans.get(path) and path not in classes}
        for name in dict.fromkeys(span.axis for each in spans.values() for span in each.values()):
            places = [place for place in _places(spans, name) if place[0] in tensors]
            self.axes[name] = _read_axis(tensors, places, others)

    def resized(self, inputs: Inputs, spans: AxisSpans, lengths: Mapping[str, int]) -> Inputs:
        """Return the inputs at other lengths.

        `inputs` must be fresh, since the tensors that need no change are passed on.
        """
        tensors = _tensors(inputs)
        is_lengths = {
            path for axis in self.axes.values() for path, held in axis.beside.items() if held is _Holds.LENGTHS
        }
        for name, new in lengths.items():
            axis, places = self.axes[name], _places(spans, name)
            old = max(tensors[path].shape[dim] for path, dim in places)
            if all(tensors[path].shape[dim] == new for path, dim in places):
                continue
            for path, dim in places:
                tensors[path] = _along(tensors[path], dim, new, axis, axis.counts.get(path))
            for path, held in axis.beside.items():
                if path in tensors and (held is _Holds.LENGTHS or path not in is_lengths):
                    tensors[path] = _beside(tensors[path], held, old, new)
        return tree.map_leaves(lambda path, leaf: tensors.get(path, leaf), inputs)


def _tensors(inputs: Inputs) -> dict[tree.Path, Tensor]:
    return {path: leaf for path, leaf in tree.leaves(inputs) if isinstance(leaf, Tensor)}


def _places(spans: AxisSpans, axis: str) -> list[_Place]:
    return [(path, dim) for path in spans for dim, span in spans[path].items() if span.axis == axis]


def _read_axis(tensors: Mapping[tree.Path, Tensor], places: list[_Place], others: Mapping[tree.Path, Tensor]) -> _Axis:
    rows = {path: tensors[path].movedim(dim, -1) for path, dim in places}
    length = max((each.shape[-1] for each in rows.values()), default=0)
    whole = {path: each for path, each in rows.items() if each.dtype in _WHOLE}
    masks = [path for path, each in rows.items() if each.dim() == 2 and len(each.unique()) <= 2]
    counts = {}
    for path, each in whole.items():
        is_beside_data = bool(rows.keys() - {path, *masks})  # or else it may be the tokens themselves
        if (first := _first_count(each)) is not None and (is_beside_data or "pos" in str(path[-1])):
            counts[path] = first
    tokens = [each for path, each in whole.items() if each.dim() == 2 and path not in (*masks, *counts)]
    return _Axis(
        {path: held for path, tensor in others.items() if (held := _holds(tensor, length))},
        counts,
        any(len(rows[path][:, 0].unique()) > len(rows[path][:, -1].unique()) for path in masks),
        tuple(sorted({position for each in tokens for position in _marks(each)})),
    )


def _first_count(rows: Tensor) -> int | None:
    """Return the number that a tensor counts up from, as `position_ids` does, or None if it does not."""
    flat = rows.reshape(-1, rows.shape[-1])
    counting = flat[(flat.diff() == 1).all(1)]
    if rows.shape[-1] < 3 or not len(counting) or flat.max() > counting.max():
        return None
    return int(counting[:, 0].max())


def _marks(rows: Tensor) -> list[int]:
    """Return the positions that hold a mark in some row, such as an end of sentence.

    With one row, nothing tells a mark from a word.
    """
    values, counts = rows[0].unique(return_counts=True)
    marks = [value for value in values[counts == 1] if ((rows == value).sum(1) == 1).all()] if len(rows) > 1 else []
    return torch.isin(rows, torch.stack(marks)).any(0).nonzero().flatten().tolist() if marks else []


def _holds(tensor: Tensor, length: int) -> _Holds | None:
    per_row = tensor[0].numel() if tensor.dim() and len(tensor) else tensor.numel()
    if not 0 < per_row <= _MOST_PLACES or tensor.dtype == torch.bool or tensor.is_complex() or not tensor.numel():
        return None
    low, high = float(tensor.min()), float(tensor.max())
    if low > 0 and high == length and per_row == 1 and torch.equal(tensor, tensor.long().to(tensor.dtype)):
        return _Holds.LENGTHS
    if tensor.dtype not in _WHOLE or not 0 <= low <= high < length:
        return None
    return _Holds.PLACES if low == 0 or high == length - 1 else _Holds.LENGTHS_OR_PLACES


def _beside(tensor: Tensor, held: _Holds, old: int, new: int) -> Tensor:
    if held is _Holds.LENGTHS:
        return (-(-tensor.long() * new // old)).to(tensor.dtype)
    return tensor.clamp(max=new - 1 if held is _Holds.PLACES else max(new - 1, 1))


def _along(tensor: Tensor, dim: int, length: int, axis: _Axis, first_count: int | None) -> Tensor:
    if first_count is not None:
        count = torch.arange(first_count, first_count + length, dtype=tensor.dtype, device=tensor.device)
        return count.expand(*tensor.movedim(dim, -1).shape[:-1], length).movedim(-1, dim).contiguous()
    index = _positions(tensor.shape[dim], length, axis)
    is_repeat = torch.cat([index.new_zeros(1, dtype=torch.bool), index[1:] == index[:-1]])
    draws = torch.rand(length, generator=torch.Generator().manual_seed(dim), device="cpu")
    data = take(tensor.detach(), dim, index, _MOST_MOVE * draws * is_repeat if is_repeat.any() else None)
    if tensor.dtype in _WHOLE and tensor.numel() and not tensor.is_meta:
        # A row that is left with only ignored labels, which are negative, gets one of its own labels back.
        label = tensor.amax(dim, keepdim=True)
        data = torch.where((data.amax(dim, keepdim=True) < 0) & (label >= 0), label, data)
    return data.requires_grad_().clone() if tensor.requires_grad else data


def _positions(old: int, new: int, axis: _Axis) -> Tensor:
    """Return the old positions that fill an axis of the new length.

    Each mark is taken once, if there is room for them all, and the other positions fill the rest evenly.
    """
    once = sorted({0, old - 1, *axis.once}) if axis.once else []
    if len(once) > new or len(once) >= old:
        once = []
    plain = torch.tensor([position for position in range(old) if position not in once], device="cpu")
    spread = torch.linspace(0, len(plain) - 1, new - len(once), dtype=torch.float64, device="cpu").round().long()
    if new == 1 and axis.is_padded_in_front:
        spread[0] = len(plain) - 1
    return torch.cat([plain[spread], plain.new_tensor(once)]).sort().values
