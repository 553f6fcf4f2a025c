"""BatchNorm with the repair built in. Users get these as `fxguard.nn`, and saved models name them by that path."""

from __future__ import annotations

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor, fx, nn

from fxguard.rules import UsageError, runtime

from .repairs import SafeBatchNorm


def require_known_gradient(gradient: str, setting: str) -> None:
    if gradient not in ("auto", "pass", "stop"):
        raise UsageError(f"{setting} must be 'auto', 'pass' or 'stop', got {gradient!r}")


class _Safe:
    """Takes the stock layer's arguments, and `gradient` as the rule FXG101 does."""

    def __init__(self, *args: Any, gradient: str = "auto", **kwargs: Any) -> None:
        require_known_gradient(gradient, "gradient")
        super().__init__(*args, **kwargs)
        self.repair = SafeBatchNorm(gradient, counts=True)  # no buffer, so the state dict is the stock layer's
        runtime.keep_repairs(self)  # type: ignore[arg-type]

    def forward(self, input: Tensor) -> Tensor:
        return safe_batch_norm(self, input)


@fx.wrap  # it tests the shape, so `symbolic_trace` is to make it one node
def safe_batch_norm(layer: Any, x: Tensor) -> Tensor:
    if x.dim() not in layer.ranks:
        raise ValueError(f"expected {' or '.join(f'{rank}D' for rank in layer.ranks)} input (got {x.dim()}D input)")
    momentum, mean, var = layer.momentum, layer.running_mean, layer.running_var
    if layer.training and not layer.track_running_stats:
        mean = var = None
    elif layer.training and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        momentum = 1 / float(layer.num_batches_tracked) if momentum is None else momentum
    by_batch = layer.training or mean is None
    # With torch's own arguments, so that another repair can go around this call as around the stock layer's.
    batch_norm = functools.partial(layer.repair, layer, F.batch_norm)
    return batch_norm(x, mean, var, layer.weight, layer.bias, by_batch, momentum or 0.0, layer.eps)


class BatchNorm1d(_Safe, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` that uses its running statistics for a single value per channel."""

    __module__ = "fxguard.nn"
    ranks = (2, 3)


class BatchNorm2d(_Safe, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` that uses its running statistics for a single value per channel."""

    __module__ = "fxguard.nn"
    ranks = (4,)


class BatchNorm3d(_Safe, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` that uses its running statistics for a single value per channel."""

    __module__ = "fxguard.nn"
    ranks = (5,)
