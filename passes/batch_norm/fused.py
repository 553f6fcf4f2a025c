"""The run-time op of the `batch-norm` rule for fused kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxguard.rules import Repair
from fxguard.rules.arguments import Key, by_key, call_with

from . import stray
from .repairs import for_stock_layer

ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "identity": lambda x, _: x,
    "relu": lambda x, _: F.relu(x),
    "leaky_relu": lambda x, slope: F.leaky_relu(x, slope),
    "elu": lambda x, alpha: F.elu(x, alpha),
    "relu6": lambda x, _: F.relu6(x),
    "silu": lambda x, _: F.silu(x),
    "gelu": lambda x, _: F.gelu(x),
    "tanh": lambda x, _: x.tanh(),
    "sigmoid": lambda x, _: x.sigmoid(),
}
SCALES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "weight": lambda w, _: w,
    "|weight| + eps": lambda w, eps: w.abs() + eps,
    "|weight|": lambda w, _: w.abs(),
    "1 + weight": lambda w, _: 1 + w,
}


@dataclass(frozen=True)
class Formula:
    """What a kernel computes from the normalised value. A number is a constant, or `(key,)` for an argument."""

    weight: Key | None
    bias: Key | None
    scale: str
    eps: float | tuple[Key]
    activation: str
    parameter: float | tuple[Key]

    def __call__(self, given: dict[Key, Any], x: Tensor, mean: Tensor, var: Tensor) -> Tensor:
        """`x` has its channels last."""
        eps, parameter = (given[n[0]] if isinstance(n, tuple) else n for n in (self.eps, self.parameter))
        y = (x - mean.flatten()) * (var.flatten() + eps).rsqrt()
        if self.weight is not None:
            y = y * SCALES[self.scale](given[self.weight].flatten(), eps)
        if self.bias is not None:
            y = y + given[self.bias].flatten()
        return ACTIVATIONS[self.activation](y, parameter).to(x.dtype)


@dataclass(frozen=True)
class Roles:
    """Which argument of the kernel is which."""

    x: Key
    mean: Key
    var: Key
    axis: int  # of the channels
    flag: Key | None = None  # true in training


class SafeFusedNorm(stray.Counting, Repair):
    summary = "uses its running statistics at that size, with its own scale and activation"
    compared_with = "a batch with those statistics"

    def __init__(self, roles: Roles, formula: Formula | None, gradient: str) -> None:
        """Without a formula, the kernel itself is called with its training flag off."""
        self.roles, self.formula, self.gradient, self.age = roles, formula, gradient, stray.new_age()

    def _is_training(self, given: dict[Key, Any]) -> bool:
        return self.roles.flag is None or bool(given.get(self.roles.flag, True))

    def acts_on(self, *args: Any, **kwargs: Any) -> bool:
        given = by_key(args, kwargs)
        shape = given[self.roles.x].shape
        return self._is_training(given) and math.prod(shape) == shape[self.roles.axis]

    def for_layer(self, layer: Any) -> Repair | None:
        return for_stock_layer(self, layer)

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        roles, given = self.roles, by_key(args, kwargs)
        if not self.acts_on(*args, **kwargs):
            if self._is_training(given):
                stray.note_real_batch(self.age)
            return call(*args, **kwargs)
        x = self.gated(given[roles.x], given[roles.mean], stray.counter_of(module))
        mean, var = given[roles.mean].clone(), given[roles.var].clone()
        if self.formula is not None:
            return self.formula(given, x.flatten(), mean, var).view(x.shape)
        assert roles.flag is not None
        return call_with(call, {**given, roles.x: x, roles.mean: mean, roles.var: var, roles.flag: False})

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Train the kernel on the value plus made-up rows that bring the batch to the running mean and variance."""
        roles, given = self.roles, by_key(args, kwargs)
        x, training = given[roles.x], roles.flag is None or given.get(roles.flag, True)
        if not training or x.numel() > given[roles.mean].numel():
            if training:
                self.history += "R"
            return call(*args, **kwargs)
        stopped = self.stops_in_reference(given[roles.mean], stray.counter_of(module))
        mean, var = given[roles.mean].double().flatten(), given[roles.var].double().flatten()
        offset = (x.detach() if stopped else x).double().flatten() - mean
        pairs = min(int((offset.square() / var.clamp(min=1e-12)).max()), 2**16) + 2
        centre = -offset / (2 * pairs)
        spread = (((2 * pairs + 1) * var - offset.square()) / (2 * pairs) - centre.square()).sqrt()
        rows = torch.cat([offset[None], torch.stack([centre + spread, centre - spread]).repeat(pairs, 1)]) + mean
        batch = {**given, roles.x: rows.view(-1, *x.shape[1:])}

        def run(dtype: torch.dtype | None) -> Tensor:
            floats = {k: v for k, v in batch.items() if isinstance(v, Tensor) and v.is_floating_point()}
            copies = {k: v.to(dtype or given[k].dtype).clone() for k, v in floats.items()}
            return call_with(call, {**batch, **copies})[:1].to(x.dtype)

        try:
            return run(torch.float64)
        except RuntimeError:  # the kernel has no fp64 form
            return run(None)
