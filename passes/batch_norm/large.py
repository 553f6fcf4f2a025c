from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from fxguard.rules import Call, Evidence, Fault, Repair, Rewrite, Study, gradients, limits

from . import cudnn
from .repairs import bind, traced_batch_norm

# It is the gradients that overflow past these, so they count only where one flows.
_OVERFLOWS = ("batch-norm-rows", "batch-norm-elements")


class WideBatchNorm(Repair):
    summary = "keeps whole-batch statistics, computes large fp16 batches in fp32, and carries on if cuDNN refuses"
    compared_with = "fp64 formula"
    uses_module = False

    def __init__(self, rows: float, elements: float) -> None:
        self.rows, self.elements = rows, elements

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, mean, var, weight, bias, training, momentum, eps = bound = bind(*args, **kwargs)
        if not (
            training
            and x.dtype == torch.float16
            and x.dim() > 2
            and (x.shape[0] > self.rows or x.numel() > self.elements)
        ):
            return cudnn.batch_norm(call, *bound)
        wide = [None if t is None else t.float() for t in (mean, var, weight, bias)]
        y = cudnn.batch_norm(call, x.float(), wide[0], wide[1], wide[2], wide[3], True, momentum, eps)
        if mean is not None and mean.dtype != torch.float32:
            mean.copy_(wide[0])
            var.copy_(wide[1])
        return y.to(x.dtype)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, mean, var, weight, bias, training, momentum, eps = bind(*args, **kwargs)
        # One cast only: each cast rounds its share of the gradient to fp16, and the shares nearly cancel.
        wide = x.double().movedim(1, -1)
        values = wide.flatten(0, -2)
        if not training or len(values) < 2:
            return call(*args, **kwargs)
        centre, spread = values.mean(0), values.var(0, correction=0)
        if mean is not None:
            mean.lerp_(centre.detach().to(mean), momentum)
            var.lerp_(values.detach().var(0).to(var), momentum)
        y = (wide - centre) / (spread + eps).sqrt()
        y = y if weight is None else y * weight
        return (y if bias is None else y + bias).movedim(-1, 1).to(x.dtype).contiguous()

    def rehearsal(self) -> Repair | None:
        return WideBatchNorm(1, 1)

    def suits(self, callee: Any) -> bool:
        return callee is F.batch_norm


class LargeBatchNorm(limits.LimitRule):
    """BatchNorm meets a limit of cuDNN.

    Past 880,801 rows or 2^31 elements torch leaves cuDNN, and fp16 gradients then overflow silently. Users of older
    versions also report `CUDNN_STATUS_INTERNAL_ERROR` on point clouds of shape (points, channels, neighbours); that is
    a warning, unless a run reproduces it.

    The statistics span the batch, so the repair never splits it. It computes such fp16 batches in fp32. When cuDNN
    refuses a forward, it carries on without cuDNN, updates the buffers once and warns once.

    The setting `limits` is as for FXG401.
    """

    code = "FXG403"
    name = "large-batch-norm"
    any_axis = True

    def _repair(self) -> Repair:
        return WideBatchNorm(*(self.table[name].most if name in self.table else math.inf for name in _OVERFLOWS))

    def _applicable(self, x: Any) -> Iterator[tuple[str, limits.Limit, tuple[Any, ...]]]:
        """Each limit on this input to a layer in training, with the lengths whose product it applies to."""
        names: list[str] = []
        if x.dtype == torch.float16 and len(x.shape) > 2:
            names += _OVERFLOWS
        if len(x.shape) == 3:
            names.append("batch-norm-cudnn")
        for name in names:
            if limit := self.table.get(name):
                yield name, limit, tuple(x.shape[:1] if limit.of == "rows" else x.shape)

    def find(self, study: Study) -> Iterator[Fault]:
        for failure in study.failures:
            if failure.call and failure.call.function is F.batch_norm and cudnn.is_refusal(failure.message):
                yield Fault.at(
                    failure, failure.sizes, "cuDNN refuses this BatchNorm", repair=self._repair(), explains=[failure]
                )
        if study.target == "cuda" and study.training:
            for call in study.calls("batch_norm"):
                if call.function is F.batch_norm:
                    yield from self._predicted(study, call)

    def _predicted(self, study: Study, call: Call) -> Iterator[Fault]:
        x, _, _, _, _, training, _, _ = bind(*call.args, **call.kwargs)
        if not training:
            return
        for name, limit, factors in self._applicable(x):
            sizes = call.where(lambda at: math.prod(map(at, factors), start=1.0) > limit.most)
            if sizes and (name not in _OVERFLOWS or gradients.flows_through(study, call)):
                advice = f"{limits.way_below(study, sizes)}, or run the layer in fp32"
                yield Fault.at(
                    call,
                    sizes,
                    limit.message,
                    repair=self._repair(),
                    suggestion=f"{advice} (the limit was {limit.source})",
                    warning=limit.warning,
                    evidence=Evidence.PREDICTED,
                )

    def rewrite(self, node: fx.Node, args: tuple[Any, ...], kwargs: dict[str, Any], target: str) -> Rewrite | None:
        if target == "cuda" and node.target in (F.batch_norm, traced_batch_norm):
            x, _, _, _, _, training, _, _ = bind(*args, **kwargs)
            if not training:
                return None
            for name, limit, factors in self._applicable(x):
                if name in _OVERFLOWS and gradients.flows_through_node(node) and math.prod(factors) > limit.most:
                    return Rewrite(self._repair(), limit.message)
        return None
