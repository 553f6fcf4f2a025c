"""Test the operands of CUDA kernels that would assert on the device, and raise as the CPU's kernels do.

The sweep seeks out sizes that index past a table's end or feed NaN to a loss. On CUDA that spoils the process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import private, tree

Arguments = dict[str, Any]  # by their names in the op's schema


class AssertGuard(private.OpWatcher):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        test = _TESTS.get(private.aten_name(func))
        if test is not None and any(tensor.is_cuda for tensor in tree.tensors((args, kwargs))):
            test(private.op_arguments(func, args, kwargs))
        return func(*args, **kwargs)


def _within(index: Tensor, length: int, negative: bool = False) -> None:
    """Raise IndexError unless each index is within the length. `negative` allows an index that counts from the end."""
    outside = (index >= length) | (index < (-length if negative else 0))
    if outside.any():
        raise IndexError(f"index {index[outside][0].item()} is out of bounds for size {length}")


def _length(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if tensor.dim() else 1


def _along_dim(given: Arguments) -> None:
    _within(given["index"], _length(given["self"], given["dim"]))


def _index_fill(given: Arguments) -> None:
    _within(given["index"], _length(given["self"], given["dim"]), negative=True)


def _flat_index(given: Arguments) -> None:
    _within(given["index"], given["self"].numel(), negative=True)


def _advanced_index(given: Arguments) -> None:
    table, axis = given["self"], 0
    if any(index is not None and not index.numel() for index in given["indices"]):
        return  # the indices broadcast to nothing, so none is looked up
    for index in given["indices"]:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            axis += index.dim()
            continue
        if index is not None and axis < table.dim():
            _within(index, table.size(axis), negative=True)
        axis += 1


def _embedding(given: Arguments) -> None:
    _within(given["indices"], len(given["weight"]))


def _embedding_renorm(given: Arguments) -> None:
    _within(given["indices"], len(given["self"]), negative=True)


def _class_targets(given: Arguments) -> None:
    scores, target = given["self"], given["target"]
    if target.is_floating_point():  # class probabilities
        return
    if "ignore_index" in given:
        target = target[target != given["ignore_index"]]
    _within(target, scores.size(1) if scores.dim() > 1 else scores.numel())


def _one_hot(given: Arguments) -> None:
    if given["num_classes"] != -1:
        _within(given["self"], given["num_classes"])


def _take_along_dim(given: Arguments) -> None:
    table, dim = given["self"], given["dim"]
    _within(given["indices"], table.numel() if dim is None else _length(table, dim), negative=True)


def _unpool(given: Arguments) -> None:
    _within(given["indices"], torch.Size(given["output_size"]).numel())


def _probabilities(values: Tensor, name: str) -> None:
    if not ((values >= 0) & (values <= 1)).all():  # NaN fails both comparisons
        raise RuntimeError(f"all elements of {name} should be between 0 and 1")


def _binary_cross_entropy(given: Arguments) -> None:
    _probabilities(given["self"], "input")
    _probabilities(given["target"], "target")


def _bernoulli(given: Arguments) -> None:
    chance = given.get("p", given["self"])
    if isinstance(chance, Tensor):
        _probabilities(chance, "p")


def _multinomial(given: Arguments) -> None:
    weights = given["self"]
    if not (weights.isfinite() & (weights >= 0)).all():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0")
    if (weights.sum(-1) == 0).any():
        raise RuntimeError("invalid multinomial distribution (sum of probabilities <= 0)")


def _poisson(given: Arguments) -> None:
    if not (given["self"] >= 0).all():
        raise RuntimeError("invalid Poisson rate, expected rate to be non-negative")


def _masked_scatter(given: Arguments) -> None:
    mask, _ = torch.broadcast_tensors(given["mask"], given["self"])
    if mask.sum() > given["source"].numel():
        raise RuntimeError("Number of elements of source < number of ones in mask")


def _repeat_interleave(given: Arguments) -> None:
    repeats, total = given.get("repeats"), given.get("output_size")
    if isinstance(repeats, Tensor) and (repeats < 0).any():
        raise RuntimeError("repeats can not be negative")
    if "self" not in given and total is not None and given["repeats"].sum() != total:
        raise RuntimeError("allocated size does not match required size")


def _assert_async(given: Arguments) -> None:
    if not given["self"].all():
        raise RuntimeError(given.get("assert_msg") or "Expected Tensor with single nonzero value, but got zero")


#: By aten's name for the op, less any underscores around it. Composite ops arrive whole only in inference mode.
_TESTS: dict[str, Callable[[Arguments], None]] = {
    **dict.fromkeys(("index_select", "index_add", "index_copy", "index_reduce"), _along_dim),
    **dict.fromkeys(("gather", "scatter", "scatter_add", "scatter_reduce"), _along_dim),
    **dict.fromkeys(("index", "index_put", "index_put_impl"), _advanced_index),
    **dict.fromkeys(("take", "put"), _flat_index),
    **dict.fromkeys(("embedding", "embedding_bag", "embedding_bag_forward_only"), _embedding),
    **dict.fromkeys(("nll_loss_forward", "nll_loss2d_forward", "multi_margin_loss"), _class_targets),
    **dict.fromkeys(("max_unpool2d", "max_unpool3d"), _unpool),
    **dict.fromkeys(("cross_entropy_loss", "nll_loss", "nll_loss_nd", "nll_loss2d"), _class_targets),
    "one_hot": _one_hot,
    "take_along_dim": _take_along_dim,
    "index_fill": _index_fill,
    "embedding_renorm": _embedding_renorm,
    "binary_cross_entropy": _binary_cross_entropy,
    "bernoulli": _bernoulli,
    "multinomial": _multinomial,
    "poisson": _poisson,
    "masked_scatter": _masked_scatter,
    "repeat_interleave": _repeat_interleave,
    "assert_async": _assert_async,
}
