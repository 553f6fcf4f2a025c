"""Tell when a tensor holds a value unlike any before it, such as a larger id or the first NaN."""

from __future__ import annotations

import bisect
import math
import operator
from typing import Any

import torch

_MOST_COLUMNS = 64  # a table up to this wide may have a range of its own in each column
_NEAR = (-2, -1, 0, 1)  # models shift their ids by a little, for padding and the like


#: The measures of a tensor. A low row has no high value, as one that is all padding. After these come the columns.
_NOT_FINITE, _EVEN_ROW, _HIGH_ROW, _LOW_ROW, _LOWEST, _HIGHEST = range(6)


class ExtremeValues:
    """Remembers the range of values at each input of each call.

    At first any wider range of whole numbers is new. Once `is_thrifty`, and always for floats, a value is new only if
    it passes a mark: the length of a table that is looked into, zero, or a power of two. Sorted ids need that, since
    each batch of them has the largest so far. Within one column, only the length of a table is a mark.
    """

    def __init__(self) -> None:
        self.is_thrifty = False
        self._tables: list[int] = []
        self._marks = sorted({0, *(sign * 2**power for sign in (1, -1) for power in range(64))})
        self._seen: dict[Any, list[float]] = {}  # each measure is made so that larger is more extreme

    def note_table(self, length: int) -> None:
        if length not in self._tables:
            bisect.insort(self._tables, length)
            self._marks = sorted({*self._marks, *(length + offset for offset in _NEAR)})

    def news(self, key: Any, tensor: torch.Tensor) -> str:
        """Return what is new in the tensor, to follow "holds", or nothing. A first tensor at its key is no news."""
        if not tensor.numel() or tensor.is_complex() or tensor.is_meta or tensor.is_quantized:
            return ""
        try:
            measures = _measures(tensor.detach() if tensor.requires_grad else tensor)
        except (RuntimeError, NotImplementedError):  # torch compares no values of this type
            return ""
        seen = self._seen.setdefault(key, list(measures))
        seen += measures[len(seen) :]
        if not any(map(operator.gt, measures, seen)):
            return ""
        wider = [index for index, measure in enumerate(measures) if measure > seen[index]]
        is_exact = not self.is_thrifty and not tensor.is_floating_point()
        new = [index for index in wider if self._is_new(index, seen[index], measures[index], is_exact)]
        for index in wider:
            seen[index] = measures[index]
        told = next((index for index in (_NOT_FINITE, _HIGHEST, _LOWEST, *new) if index in new), None)
        return "" if told is None else _spell(told, measures[told])

    def _is_new(self, index: int, old: float, new: float, is_exact: bool) -> bool:
        if index > _HIGHEST:
            return bisect.bisect(self._tables, new) != bisect.bisect(self._tables, old)
        if index <= _EVEN_ROW or (is_exact and index >= _LOWEST):
            return True
        if index in (_LOW_ROW, _LOWEST):
            return bisect.bisect(self._marks, -new) != bisect.bisect(self._marks, -old) or 0 in (old, new)
        return bisect.bisect(self._marks, new) != bisect.bisect(self._marks, old)


def _measures(values: torch.Tensor) -> list[float]:
    """This runs for each input of each step, so it makes as few calls as it can."""
    rows = values.flatten(1) if values.dim() > 1 else values.reshape(1, -1)
    lows, highs = rows.amin(1).tolist(), rows.amax(1).tolist()
    has_even_row = rows.shape[1] > 1 and any(map(operator.eq, lows, highs))
    if not math.isfinite(sum(lows) + sum(highs)):
        return [1, has_even_row, *[-math.inf] * 4]
    columns = values.amax(0).tolist() if values.dim() == 2 and values.shape[1] <= _MOST_COLUMNS else []
    return [0, has_even_row, max(lows), -min(highs), -min(lows), max(highs), *columns]


def _spell(index: int, measure: float) -> str:
    if index == _NOT_FINITE:
        return "a value that is not finite, for the first time"
    if index == _EVEN_ROW:
        return "a row whose values are all the same, for the first time"
    if index == _HIGH_ROW:
        return f"a row with no value below {measure:,.7g}, for the first time"
    if index == _LOW_ROW:
        return f"a row with no value above {-measure:,.7g}, for the first time"
    if index == _LOWEST:
        return f"{-measure:,.7g}, its smallest value so far"
    column = f" in column {index - _HIGHEST - 1}" if index > _HIGHEST else ""
    return f"{measure:,.7g}, its largest value so far{column}"
