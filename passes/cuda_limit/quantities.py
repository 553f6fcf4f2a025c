"""What CUDA's kernels count, worked out from a call's arguments.

Finding, compiling and the repair all count here, so they cannot disagree. A length is therefore an int, a symbolic
int, or an array with an entry for each batch size.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch.nn.functional as F

Given = dict[str, Any]  # a call's arguments by name
At = Callable[[Any], Any]  # gives the value to use for a length

ATTENTION, MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
POOLS = ("fractional_max_pool2d", "fractional_max_pool2d_with_indices")
SOLVERS = ("linalg_eigvalsh", "linalg_eigh")
PARAMETERS = {
    ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p", "is_causal"),
    MULTI_HEAD: tuple(inspect.signature(F.multi_head_attention_forward).parameters),
    "pad": ("input", "pad", "mode", "value"),
    "interpolate": ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"),
    "grid_sample": ("input", "grid", "mode", "padding_mode", "align_corners"),
    "cdist": ("x1", "x2", "p", "compute_mode"),
    **dict.fromkeys(
        POOLS, ("input", "kernel_size", "output_size", "output_ratio", "return_indices", "_random_samples")
    ),
    **dict.fromkeys(SOLVERS, ("input", "UPLO")),
}

# Saved models hold these names, so each must keep its meaning.
ROWS = "rows"
HEADS = "heads"
CHANNELS = "channels"
ELEMENTS = "elements"  # of the input or the result, whichever has more
INPUT_ELEMENTS = "input elements"
RESULT_ELEMENTS = "result elements"
CUDNN_ROWS = "rows through cuDNN"
LARGE_GRID_ROWS = "rows through cuDNN with a large grid"
DISTANCES = "distances"
EARLIER_DIFFERENCES = "differences before the last matrix"
OF_ELEMENTS = (ELEMENTS, INPUT_ELEMENTS, RESULT_ELEMENTS)

_INT32_MAX = 2**31 - 1
# cuDNN takes more rows of a small grid, by a rule that is not published. This is the only side that was measured.
_SMALL_GRID_SIDE = 3
# torch leaves cuDNN for its own grid_sample kernel past this many channels.
_MOST_CUDNN_CHANNELS = 1024
# With p=2 and more rows than this on either side, cdist by default multiplies matrices, which has no such limits.
_MOST_DIRECT_ROWS = 25


def itself(length: Any) -> Any:
    return length


def count(quantity: str, op: str, given: Given, at: At = itself) -> Any:
    """How much of a quantity the call has. It is 0 where the call's shapes lead to a kernel that does not count it."""
    shape = [at(length) for length in first_input(op, given).shape]
    if quantity == ROWS:
        return _rows(op, given, shape)
    if quantity == HEADS:
        return shape[-3] if len(shape) >= 3 else 0
    if quantity == CHANNELS:
        return shape[channel_axis(op, len(shape))]
    if quantity in (CUDNN_ROWS, LARGE_GRID_ROWS):
        return _sampled_rows(quantity, shape, [at(length) for length in given["grid"].shape])
    if quantity in (DISTANCES, EARLIER_DIFFERENCES):
        return _pairs(quantity, given, at)
    return _elements(quantity, op, given, shape, at)


def first_input(op: str, given: Given) -> Any:
    return given[PARAMETERS[op][0]]


def channel_axis(op: str, rank: int) -> int:
    """For 2-d pooling or 1-d padding, either of which may come without an axis of rows."""
    return rank - 3 if op in POOLS else rank - 2


def _rows(op: str, given: Given, shape: list[Any]) -> Any:
    if op == "cdist":
        return shape[0] if len(shape) == len(given["x2"].shape) == 2 else 0
    if len(shape) < (4 if op in POOLS else 3):
        return 0  # one sample, without an axis of rows
    if op in SOLVERS:
        return math.prod(shape[:-2])
    return shape[1] if op == MULTI_HEAD else shape[0]


def _elements(quantity: str, op: str, given: Given, shape: list[Any], at: At) -> Any:
    if len(shape) < 3:
        return 0
    if quantity == INPUT_ELEMENTS:
        return math.prod(shape)
    result = _padded(shape, given, at) if op == "pad" else _interpolated(shape, given, at)
    if quantity == RESULT_ELEMENTS:
        return math.prod(result)
    return shape[0] * _larger(math.prod(shape[1:]), math.prod(result[1:]))


def _padded(shape: list[Any], given: Given, at: At) -> list[Any]:
    result = list(shape)
    for position, amount in enumerate(given["pad"]):
        axis = -1 - position // 2  # two amounts for each axis, from the last one back
        result[axis] = result[axis] + at(amount)
    return result


def _interpolated(shape: list[Any], given: Given, at: At) -> list[Any]:
    lengths = shape[2:]
    if given.get("size") is not None:
        return shape[:2] + [at(size) for size in _for_each(given["size"], len(lengths))]
    scales = _for_each(given["scale_factor"], len(lengths))
    return shape[:2] + [_floor(length * scale) for length, scale in zip(lengths, scales, strict=True)]


def _for_each(argument: Any, axes: int) -> list[Any]:
    return list(argument) if isinstance(argument, (tuple, list)) else [argument] * axes


def _sampled_rows(quantity: str, shape: list[Any], grid: list[Any]) -> Any:
    if len(shape) != 4:
        return 0
    rows = _only_if(shape[1] <= _MOST_CUDNN_CHANNELS, shape[0])
    # Nor does torch give cuDNN a tensor that needs 64-bit indices.
    rows = _only_if(_larger(math.prod(shape), math.prod(grid)) <= _INT32_MAX, rows)
    if quantity == LARGE_GRID_ROWS:
        return _only_if(_larger(grid[1], grid[2]) > _SMALL_GRID_SIDE, rows)
    return rows


def distance_shape(given: Given, at: At = itself) -> list[Any]:
    """The shape of cdist's result: the two inputs' leading axes, broadcast, and then the rows of each."""
    first, second = given["x1"].shape, given["x2"].shape
    shape = [at(first[-2]), at(second[-2])]
    for back in range(3, max(len(first), len(second)) + 1):
        lengths = [at(side[-back]) if len(side) >= back else 1 for side in (first, second)]
        shape.insert(0, _larger(lengths[0], lengths[1]))
    return shape


def _pairs(quantity: str, given: Given, at: At) -> Any:
    *leading, rows, columns = distance_shape(given, at)
    matrices = math.prod(leading)
    if quantity == DISTANCES:
        amount = matrices * rows * columns
    else:
        # Backward keeps a difference for each distance and feature, and finds where a matrix starts in 32 bits.
        amount = (matrices - 1) * rows * columns * at(given["x1"].shape[-1])
    mode = given.get("compute_mode")
    if given.get("p", 2) != 2 or mode == "donot_use_mm_for_euclid_dist":
        return amount
    if mode == "use_mm_for_euclid_dist":
        return 0
    return _only_if(_larger(rows, columns) <= _MOST_DIRECT_ROWS, amount)


def _larger(a: Any, b: Any) -> Any:
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return np.maximum(a, b)
    return a if a >= b else b


def _floor(number: Any) -> Any:
    return np.floor(number) if isinstance(number, np.ndarray) else math.floor(number)


def _only_if(condition: Any, amount: Any) -> Any:
    if isinstance(condition, np.ndarray):
        return np.where(condition, amount, 0)
    return amount if condition else 0
