"""The ways in which one sample can stand out."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ...core import tree

LEAST, MOST = -1, 1
#: The kinds of measure, likeliest to matter first.
NAN, UNIFORM, LENGTH, WHOLE, REAL = range(5)
MOST_PARTS = 1024  # of one sample
_ORDERED = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8)  # `aminmax` takes these everywhere


class Measure(NamedTuple):
    kind: int
    sign: int
    value: float
    words: str  # takes the part's name, and has fields for the value and the shape
    axis: int | None = None


def of_tensor(tensor: torch.Tensor) -> Iterator[Measure]:
    count = tensor.numel()
    yield from of_length(count)
    if sum(length > 1 for length in tensor.shape) > 1:  # with one axis, the count is its length
        for axis, length in enumerate(tensor.shape):
            yield Measure(LENGTH, MOST, length, "has the longest axis in {}, of {shape}", axis)
            yield Measure(LENGTH, LEAST, length, "has the shortest axis in {}, of {shape}", axis)
    if not count:
        return
    low, high = _bounds(tensor)
    if math.isnan(low):
        yield Measure(NAN, MOST, 0, "has NaN in {}")
        return
    kind = REAL if tensor.is_floating_point() else WHOLE
    if low == high and count > 1:
        yield Measure(UNIFORM, MOST, high, "has only the value {value:.10g} in {}")
        yield Measure(UNIFORM, LEAST, low, "has only the value {value:.10g} in {}")
    yield Measure(kind, MOST, high, "has the largest value in {}, {value:.10g}")
    yield Measure(kind, LEAST, low, "has the smallest value in {}, {value:.10g}")


def of_length(length: int) -> Iterator[Measure]:
    yield Measure(LENGTH, MOST, length, "is the longest: {} has {shape}")
    yield Measure(LENGTH, LEAST, length, "is the shortest: {} has {shape}")


def outer_values(tensor: torch.Tensor) -> set[int]:
    """Return the two smallest and the two largest whole numbers.

    The outermost may be an `ignore_index`, and hide the next.
    """
    if tensor.is_floating_point() or tensor.dtype == torch.bool or not tensor.numel():
        return set()
    low, high = map(int, _bounds(tensor))
    if high - low < 2:
        return {low, high}
    whole = tensor if tensor.dtype in _ORDERED else tensor.long()
    above, below = whole.masked_fill(whole == low, high), whole.masked_fill(whole == high, low)
    return {low, int(above.min()), int(below.max()), high}


def _bounds(tensor: torch.Tensor) -> tuple[float, float]:
    if tensor.numel() == 1:
        return (tensor.item(),) * 2
    low, high = (tensor if tensor.dtype in _ORDERED else tensor.double()).aminmax()
    return low.item(), high.item()


def make_up(sample: Any) -> Hashable:
    """Return what a sample consists of: the types of its parts, under their keys. The lengths of lists do not count."""

    def kind(leaf: Any) -> Any:
        return (leaf.dtype, leaf.ndim) if isinstance(leaf, (torch.Tensor, np.ndarray)) else type(leaf)

    leaves = tree.leaves(sample, whole=list)
    return frozenset((path, kind(leaf)) for path, leaf in itertools.islice(leaves, MOST_PARTS))


def name(path: tree.Path) -> str:
    if not path:
        return "the batch"
    return repr(str(path[-1])) if isinstance(path[-1], str) else tree.spell("batch", path)


def shape(part: torch.Tensor | str) -> str:
    if isinstance(part, str):
        return f"{len(part)} characters"
    lengths = tuple(part.shape[1:] if part.shape[:1] == (1,) and part.dim() > 1 else part.shape)
    return f"length {lengths[0]}" if len(lengths) == 1 else f"shape {lengths}"
