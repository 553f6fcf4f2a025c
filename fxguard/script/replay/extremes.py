"""Tell when a tensor holds a value unlike any before it, such as a larger id or the first NaN."""

from __future__ import annotations

import bisect
import math
from typing import Any

import torch

_MOST_COLUMNS = 64  # a table up to this wide may have a range of its own in each column
_NEAR = (-2, -1, 0, 1)  # models shift their ids by a little, for padding and the like


class ExtremeValues:
    """Remembers the range of values at each input of each call.

    At first any wider range of whole numbers is new. Once `is_thrifty`, and always for floats, a value is new only if it
    passes a mark: the length of a table that is looked into, zero, or a power of two. Sorted ids need that, since each
    batch of them has the largest so far.
    """

    def __init__(self) -> None:
        self.is_thrifty = False
        self._marks = sorted({0, 1, *(sign * 2**power for sign in (1, -1) for power in range(64))})
        self._seen: dict[Any, list[float]] = {}  # each measure is made so that larger is more extreme

    def note_table(self, length: int) -> None:
        for mark in (length + offset for offset in _NEAR):
            index = bisect.bisect_left(self._marks, mark)
            if self._marks[index] != mark:
                self._marks.insert(index, mark)

    def news(self, key: Any, tensor: torch.Tensor) -> str:
        """Return what is new in the tensor, to follow "holds", or nothing. A first tensor at its key is no news."""
        if not tensor.numel() or tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            return ""
        values = tensor.detach().to(torch.uint8) if tensor.dtype is torch.bool else tensor.detach()
        try:
            measures = _measures(values)
        except (RuntimeError, NotImplementedError):  # torch compares no values of this type
            return ""
        seen = self._seen.setdefault((key, len(measures)), measures)
        wider = [index for index, measure in enumerate(measures) if measure > seen[index]]
        goes_by_marks = self.is_thrifty or tensor.is_floating_point()
        new = [
            index for index in wider if not goes_by_marks or self._passes_a_mark(index, seen[index], measures[index])
        ]
        for index in wider:
            seen[index] = measures[index]
        return _spell(new[0], measures[new[0]]) if new else ""

    def _passes_a_mark(self, index: int, old: float, new: float) -> bool:
        if index == _LOWEST:
            return bisect.bisect(self._marks, -new) != bisect.bisect(self._marks, -old) or (new == 0) != (old == 0)
        return bisect.bisect(self._marks, new) != bisect.bisect(self._marks, old)


_NOT_FINITE, _EVEN_ROW, _LOWEST = range(3)  # the measures after these are the highest of each column


def _measures(values: torch.Tensor) -> list[float]:
    if values.dim() < 2:
        low, high = (end.item() for end in torch.aminmax(values))
        highest, has_even_row = [high], low == high and values.numel() > 1
    else:
        rows = values.reshape(len(values), -1)
        lows, highs = rows.amin(1), rows.amax(1)
        low, high = lows.min().item(), highs.max().item()
        is_a_table = values.dim() == 2 and values.shape[1] <= _MOST_COLUMNS
        highest = values.amax(0).tolist() if is_a_table else [high]
        has_even_row = rows.shape[1] > 1 and bool((lows == highs).any())
    if not math.isfinite(low + high):
        return [1, has_even_row, *[-math.inf] * (1 + len(highest))]
    return [0, has_even_row, -low, *highest]


def _spell(index: int, measure: float) -> str:
    if index == _NOT_FINITE:
        return "a value that is not finite, for the first time"
    if index == _EVEN_ROW:
        return "a row whose values are all the same, for the first time"
    return (
        f"{-measure:,.7g}, its smallest value so far"
        if index == _LOWEST
        else f"{measure:,.7g}, its largest value so far"
    )
