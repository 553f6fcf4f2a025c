"""Find the rows that stand out in a block of a table, so that only they need be measured one by one.

Measuring a sample takes some thirty times as long as reading a row of a table. A table here is a data set whose samples
all have the same parts, of the same types and shapes, and whose loader stacks them as torch does by default.
"""

from __future__ import annotations

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from ...core.shortcuts import Declined
from .columns import MOST_COLUMNS

_OUTER = 2  # whole numbers at each end; see `measures.outer_values`
_ORDERED = (torch.float32, torch.float64, torch.int64)


def rows_that_stand_out(model: Any, block: Sequence[Any], kept: int) -> list[int] | Declined:
    """Return the positions of the `kept` most extreme samples by each measure of values, in order.

    `model` is a sample that has been measured. Every sample of the block must be made up just as it is.
    """
    found: set[int] = set()
    for column in _columns([model, *block]):
        if isinstance(column, Declined):
            return column
        try:
            values = default_collate(list(column[1:])).detach().reshape(len(block), -1)
            values = values if values.dtype in _ORDERED else _widened(values)
            found.update(_extreme_rows(values, kept), _leading_in_a_column(values, np.shape(column[0])))
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            return Declined(f"a part of the samples cannot be stacked and ordered ({error})")
    return sorted(found)


def _columns(samples: Sequence[Any]) -> Iterator[Sequence[Any] | Declined]:
    """Yield each part of the samples as one sequence, or why they are no rows of a table."""
    first = samples[0]
    if len(set(map(type, samples))) > 1:
        yield Declined("the samples differ in a type")
    elif isinstance(first, (torch.Tensor, np.ndarray)):
        is_alike = len({(sample.dtype, sample.shape) for sample in samples}) == 1
        yield samples if is_alike else Declined("the samples differ in a shape or a dtype")
    elif isinstance(first, numbers.Real):
        yield samples
    elif isinstance(first, (tuple, list)) and len(set(map(len, samples))) == 1:
        for column in zip(*samples, strict=True):
            yield from _columns(column)
    elif isinstance(first, Mapping) and all(sample.keys() == first.keys() for sample in samples):
        for key in first:
            yield from _columns([sample[key] for sample in samples])
    else:
        yield Declined("the samples differ in their parts, or hold something other than numbers")


def _widened(values: torch.Tensor) -> torch.Tensor:
    if values.is_complex():
        raise TypeError("they are complex")
    return values.double() if values.is_floating_point() else values.long()


def _leading_in_a_column(values: torch.Tensor, shape: tuple[int, ...]) -> Iterator[int]:
    """Yield the rows with the highest and the lowest whole number of each column. `shape` is that of one row."""
    if shape and 1 < shape[-1] <= MOST_COLUMNS:
        columns = values.view(len(values), -1, shape[-1]).double()
        for signed in (columns, -columns):
            highest = signed.where(signed == signed.round(), -torch.inf).amax(1).max(0)
            yield from highest.indices[highest.values.isfinite()].tolist()


def _extreme_rows(values: torch.Tensor, kept: int) -> Iterator[int]:
    """Yield the rows that hold NaN, the highest and the lowest, and the highest and lowest that are all one value."""
    low, high = values.aminmax(dim=1)
    has_nan = low.isnan()
    yield from has_nan.nonzero().flatten()[:kept].tolist()
    for among in (~has_nan, low == high):
        rows = among.nonzero().flatten()
        yield from rows[high[rows].argsort(descending=True, stable=True)[:kept]].tolist()
        yield from rows[low[rows].argsort(stable=True)[:kept]].tolist()
    if not values.is_floating_point():
        distinct = values.unique()
        for value in (*distinct[:_OUTER], *distinct[-_OUTER:]):
            yield int((values == value).any(1).nonzero()[0])
