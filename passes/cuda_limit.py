from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxguard.rules import Fault, Rewrite, Study

from . import _limits
from ._arguments import by_name
from .split_ops import ATTENTION, MULTI_HEAD, PARAMETERS, SplitRows, row_factors


class CudaLimit(_limits.LimitRule):
    """One of torch's CUDA kernels meets its size limit.

    Point clouds, video and windowed attention fold other axes into the batch, so batch 4 works and batch 8 dies in
    the kernel. Attention stops at 65,535 rows, also inside `MultiheadAttention` and `TransformerEncoderLayer`.
    Padding, upsampling, fractional pooling, `grid_sample`, `eigvalsh` and `cdist` have limits too. They are predicted
    from shapes, so `target="cuda"` needs no GPU.

    The repair runs the op in pieces under the limit, with masks cut alongside. Dropout then draws other numbers than
    one call would.

    The setting `limits` takes a file from `fxguard probe`, or a mapping from a limit's name to its number, or to None
    if it is gone.
    """

    code = "FXG401"
    name = "cuda-limit"

    def find(self, study: Study) -> Iterator[Fault]:
        for call in study.calls(*PARAMETERS) if study.target == "cuda" else ():
            given = by_name(PARAMETERS[call.name], call.args, call.kwargs)
            x = call.inputs[0]
            limit = self.table.get(_limit_name(call.name, given, x.channels_last, study.training))
            if limit is not None:
                factors = _measured(call.name, given, (call.outputs or [x])[0], limit.of, study.training)
                yield Fault.at(
                    call,
                    call.where(lambda at: math.prod(map(at, factors), start=1.0) > limit.most),
                    limit.message,
                    repair=SplitRows(call.name, limit.most, limit.of),
                    suggestion=f"use a smaller batch, or split the call (the limit was {limit.source})",
                    explains=[call.run.failure]
                    if call.run.failure and study.device == "cuda" and _is_cuda_error(call.run.failure.message)
                    else [],
                    warning=limit.warning,
                    evidence="predicted",
                )

    def rewrite(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], target: str) -> Rewrite | None:
        op = getattr(node.target, "__name__", "")
        if target != "cuda" or op not in PARAMETERS:
            return None
        given = by_name(PARAMETERS[op], args, kwargs)
        x, result = given[PARAMETERS[op][0]], node.meta["example_value"]
        result = result if isinstance(result, torch.Tensor) else result[0]
        channels_last = x.dim() == 4 and x.shape[1] != 1 and x.stride(1) == 1
        limit = self.table.get(_limit_name(op, given, bool(channels_last), result.requires_grad))
        # Comparing a symbolic size leaves a guard, so a later batch that crosses the limit is compiled again.
        if limit is None or not math.prod(_measured(op, given, result, limit.of, result.requires_grad)) > limit.most:
            return None
        return Rewrite(SplitRows(op, limit.most, limit.of), limit.message, limit.warning)


def _is_cuda_error(message: str) -> bool:
    return any(
        word in message.lower() for word in ("cuda", "cudnn", "cusolver", "32-bit", "int_max", "attention", "mha_")
    )


def _limit_name(op: str, given: dict[str, Any], channels_last: bool, backward: bool) -> str:
    x = given[PARAMETERS[op][0]]
    rank, mode = len(x.shape), given.get("mode")
    if op in (ATTENTION, MULTI_HEAD):
        if rank != (4 if op == ATTENTION else 3) or (op == MULTI_HEAD and given.get("need_weights", True)):
            return ""  # these take the plain path, which has no limit
        dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else x.dtype
        if dtype in (torch.float16, torch.bfloat16):
            return "attention-backward" if backward else "attention-flash"
        return "attention-dropout" * (
            dtype == torch.float32 and bool(given.get("dropout_p")) and given.get("training", True)
        )
    if op == "pad" and mode in ("reflect", "replicate"):
        return (
            f"{mode}-2d"
            if rank == 4
            else "reflect-1d" * (mode == "reflect" and rank == 3 and len(given["pad"]) == 2 and backward)
        )
    if op == "interpolate" and rank == 4 and not given.get("antialias"):
        if mode == "bilinear":
            return "bilinear" * (backward or channels_last)
        return "nearest" * (mode in (None, "nearest") and backward and channels_last)
    if op == "grid_sample":
        through_cudnn = (
            mode in (None, "bilinear") and given.get("padding_mode", "zeros") == "zeros" and given.get("align_corners")
        )
        return "grid-sample" * bool(rank == 4 and through_cudnn)
    if op == "cdist":
        return ("cdist-backward" if backward else "cdist") * (
            given.get("p") == 1 and rank == len(given["x2"].shape) == 2
        )
    return {"fractional_max_pool2d": "fractional-pool" * (rank == 4), "linalg_eigvalsh": "eigvalsh"}.get(op, "")


def _measured(op: str, given: dict[str, Any], result: Any, of: str, backward: bool) -> tuple[Any, ...]:
    """The lengths whose product the limit applies to."""
    if of == "rows":
        return row_factors(op, given)
    counts_result = op == "interpolate" or (given["mode"] == "replicate" and backward)
    return tuple((result if counts_result else given["input"]).shape)
