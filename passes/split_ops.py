"""The run-time op of the `cuda-limit` rule: torch's ops with independent rows, and how to cut each."""

from __future__ import annotations

import contextlib
import inspect
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxguard import tree
from fxguard.rules import Repair

from ._arguments import by_name
from ._rows import Rows

ATTENTION, MULTI_HEAD = "scaled_dot_product_attention", "multi_head_attention_forward"
PARAMETERS = {
    ATTENTION: ("query", "key", "value", "attn_mask", "dropout_p", "is_causal"),
    MULTI_HEAD: tuple(inspect.signature(F.multi_head_attention_forward).parameters),
    "pad": ("input", "pad", "mode", "value"),
    "interpolate": ("input", "size", "scale_factor", "mode", "align_corners", "recompute_scale_factor", "antialias"),
    "fractional_max_pool2d": (
        "input", "kernel_size", "output_size", "output_ratio", "return_indices", "_random_samples",
    ),
    "grid_sample": ("input", "grid", "mode", "padding_mode", "align_corners"),
    "linalg_eigvalsh": ("input", "UPLO"),
    "cdist": ("x1", "x2", "p", "compute_mode"),
}  # fmt: skip


def row_factors(op: str, given: dict[str, Any]) -> tuple[Any, ...]:
    """The lengths whose product is the op's number of rows."""
    shape = given[PARAMETERS[op][0]].shape
    return tuple(shape[1:2] if op == MULTI_HEAD else shape[:-2] if op == "linalg_eigvalsh" else shape[:1])


def _row_elements(op: str, given: dict[str, Any]) -> Any:
    """The size of one row of the input or the result, whichever is larger."""
    channels, *lengths = given["input"].shape[1:]
    if op == "pad":
        grown = [n + sum(given["pad"][2 * i : 2 * i + 2]) for i, n in enumerate(reversed(lengths))]
    elif given.get("size") is not None:
        grown = list(given["size"]) if isinstance(given["size"], (tuple, list)) else [given["size"]] * len(lengths)
    else:
        scale = given["scale_factor"]
        scales = scale if isinstance(scale, (tuple, list)) else [scale] * len(lengths)
        grown = [math.floor(n * s) for n, s in zip(lengths, scales, strict=True)]
    return channels * max(math.prod(lengths), math.prod(grown))


def _layout(op: str, given: dict[str, Any]) -> Rows:
    first = PARAMETERS[op][0]
    if op == ATTENTION:  # a mask or key of one row is broadcast, and goes whole to every piece
        keys = [
            k
            for k in ("key", "value", "attn_mask")
            if given.get(k) is not None and given[k].dim() == given[first].dim()
        ]
        return Rows(dict.fromkeys([first, *(k for k in keys if given[k].shape[0] != 1)], 0))
    if op == MULTI_HEAD:
        by_head = [k for k in ("attn_mask", "static_k", "static_v") if given.get(k) is not None and given[k].dim() == 3]
        axes: Any = {"query": 1, "key": 1, "value": 1, "key_padding_mask": 0, **dict.fromkeys(by_head, 0)}
        return Rows(axes, (1, 0), multiples=dict.fromkeys(by_head, given["num_heads"]))
    return Rows(dict.fromkeys([first, *(k for k in ("grid", "_random_samples") if k in given)], 0), (0, 0))


class SplitRows(Repair):
    summary = "runs in pieces under the limit"
    compared_with = "one call on the CPU"

    def __init__(self, op: str, most: int, of: str) -> None:
        self.op, self.most, self.of = op, most, of

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        op, given = self.op, by_name(PARAMETERS[self.op], args, kwargs)
        x = given[PARAMETERS[op][0]]
        if (
            x.is_nested
            or x.dim() < (2 if op == "cdist" else 3)
            or (op == "cdist" and max(x.dim(), given["x2"].dim()) > 2)
        ):
            return call(*args, **kwargs)
        limit = self.most if self.of == "rows" else max(self.most // _row_elements(op, given), 1)
        if math.prod(row_factors(op, given)) <= limit:
            return call(*args, **kwargs)
        if op == "linalg_eigvalsh":
            flat = {0: x.flatten(0, -3), "UPLO": given.get("UPLO", "L")}
            return Rows({0: 0}).under(limit, call, flat).unflatten(0, x.shape[:-2])
        if op == "fractional_max_pool2d" and given.get("_random_samples") is None:
            given["_random_samples"] = torch.rand(x.shape[0], x.shape[1], 2, dtype=x.dtype, device=x.device)
        return _layout(op, given).under(limit, call, given)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        like = tree.tensors((args, kwargs))[0]
        if like.device.type == "cpu":
            return call(*args, **kwargs)
        if self.op == "fractional_max_pool2d" and kwargs.get("_random_samples") is None:
            kwargs["_random_samples"] = torch.rand(*like.shape[:2], 2, dtype=like.dtype, device=like.device)
        args, kwargs = tree.map_tensors(lambda t: _cast(t.cpu(), torch.float32), (args, kwargs))
        return tree.map_tensors(lambda t: _cast(t.to(like.device), like.dtype), call(*args, **kwargs))

    def rehearsal(self) -> Repair | None:
        return SplitRows(self.op, 1, self.of)

    def during_parity(self) -> contextlib.AbstractContextManager[Any]:
        return _NoAttentionDropout() if self.op in (ATTENTION, MULTI_HEAD) else contextlib.nullcontext()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype != torch.float64 else tensor


class _NoAttentionDropout(TorchFunctionMode):
    """Pieces draw other random numbers than one call would, so they can only be compared without dropout."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in (ATTENTION, MULTI_HEAD):
            return func(**{**by_name(PARAMETERS[name], args, kwargs or {}), "dropout_p": 0.0})
        return func(*args, **(kwargs or {}))
