"""The part of the `batch-norm` rule that deals with fused kernels, which it recognises by experiment."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxguard.rules import Repair
from fxguard.run.machine import raise_if_machines
from fxguard.sweep.kernel import Kernel

from ..shared.arguments import Key, by_key, call_with
from . import stray

_ACTIVATIONS: dict[str, Callable[[Tensor, float], Tensor]] = {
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
_SCALES: dict[str, Callable[[Tensor, float], Tensor]] = {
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
            y = y * _SCALES[self.scale](given[self.weight].flatten(), eps)
        if self.bias is not None:
            y = y + given[self.bias].flatten()
        return _ACTIVATIONS[self.activation](y, parameter).to(x.dtype)


@dataclass(frozen=True)
class Roles:
    """Which argument of the kernel is which."""

    x: Key
    mean: Key
    var: Key
    axis: int  # of the channels
    flag: Key | None = None  # true in training


class SafeFusedNorm(Repair):
    summary = "uses its running statistics at that size, with its own scale and activation"
    compared_with = "a batch with those statistics"
    uses_module = False
    history = ""  # for the reference alone: R for each real batch, s for each single value

    def __init__(self, roles: Roles, formula: Formula | None, gradient: str) -> None:
        """Without a formula, the kernel itself is called with its training flag off."""
        self.roles, self.formula, self.gradient, self.age = roles, formula, gradient, stray.new_age()

    def _is_training(self, given: dict[Key, Any]) -> bool:
        return self.roles.flag is None or bool(given.get(self.roles.flag, True))

    def acts_on(self, *args: Any, **kwargs: Any) -> bool:
        given = by_key(args, kwargs)
        shape = given[self.roles.x].shape
        return bool(self._is_training(given) and math.prod(shape) == shape[self.roles.axis])

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        roles, given = self.roles, by_key(args, kwargs)
        if not self.acts_on(*args, **kwargs):
            if self._is_training(given):
                stray.note_real_batch(self.age)
            return call(*args, **kwargs)
        x = stray.gate(given[roles.x], self.age, self.gradient)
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
            self.history += "R" * bool(training)
            return call(*args, **kwargs)
        stopped = self.gradient == "stop" or (self.gradient == "auto" and "R" in self.history[-8:])
        self.history += "s"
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


# Weakly, since a kernel holds tensors on the GPU.
_identified: weakref.WeakKeyDictionary[Kernel, dict[str, SafeFusedNorm | None]] = weakref.WeakKeyDictionary()


def identify(kernel: Kernel | None, gradient: str) -> SafeFusedNorm | None:
    """A repair for the kernel, if it behaves as a BatchNorm with running statistics."""
    if kernel is None or len(kernel.axes) != 1:
        return None
    known = _identified.setdefault(kernel, {})
    if gradient not in known:
        try:
            with kernel.running():
                known[gradient] = _Experiment(kernel).repair(gradient)
        except Exception:  # it does not take the arguments that a normalisation would
            known[gradient] = None
    return known[gradient]


class _Experiment:
    def __init__(self, kernel: Kernel) -> None:
        self.call = getattr(kernel.function, "apply", kernel.function)
        self.given = by_key(*kernel.arguments([0] * 16))
        ((_, self.x),) = kernel.axes
        generator = torch.Generator().manual_seed(0)
        x = self.given[self.x]
        self.vectors = [
            k
            for k, v in self.given.items()
            if k != self.x and isinstance(v, Tensor) and v.is_floating_point() and v.dim()
        ]
        channels = self.given[self.vectors[0]].numel()
        self.axis = 1 if x.shape[1] == channels else -1
        # A small spread makes eps show, and weights of both signs show an absolute value.
        self.given[self.x] = (0.05 * torch.randn(x.shape, generator=generator, device="cpu")).to(x)
        for key in self.vectors:
            values = 0.5 + 2 * torch.rand(channels, generator=generator, device="cpu")
            values[::2] *= -1
            self.given[key] = values.to(self.given[key]).view(self.given[key].shape)

    def fresh(self, changes: dict[Key, Any]) -> dict[Key, Any]:
        return {k: v.detach().clone() if isinstance(v, Tensor) else v for k, v in {**self.given, **changes}.items()}

    def run(self, changes: dict[Key, Any]) -> tuple[Tensor, dict[Key, Any]]:
        given = self.fresh(changes)
        with torch.no_grad():
            return call_with(self.call, given), given

    def written(self, given: dict[Key, Any]) -> list[Key]:
        return [key for key in self.vectors if not torch.equal(given[key], self.given[key])]

    def repair(self, gradient: str) -> SafeFusedNorm | None:
        y, after = self.run({})
        _, shifted = self.run({self.x: self.given[self.x] + 1})
        var, mean = sorted(self.written(after), key=lambda key: float((shifted[key] - after[key]).abs().sum()))
        self.given[var] = self.given[var].abs()
        flags = [k for k, v in self.given.items() if v is True and not self.written(self.run({k: False})[1])]
        roles = Roles(self.x, mean, var, self.axis, flags[0] if flags else None)
        candidates = [None] * bool(flags) + list(itertools.islice(self.formulas(roles, y), 1))
        # The kernel's own eval path follows its arguments best, but some compute no weight gradient there.
        right = [formula for formula in candidates if self.agrees(SafeFusedNorm(roles, formula, "pass"))]
        return SafeFusedNorm(roles, right[0], gradient) if right else None

    def formulas(self, roles: Roles, y: Tensor) -> Iterator[Formula]:
        """The formulas that reproduce the kernel's training output, best first."""
        x, y = (t.movedim(self.axis, -1).flatten(0, -2).float() for t in (self.given[self.x], y))
        var, mean = torch.var_mean(x, 0, correction=0)
        x, y = x[:16], y[:16]
        affine: list[Key | None] = [key for key in self.vectors if key not in (roles.mean, roles.var)]
        numbers: list[Any] = [(key,) for key, value in self.given.items() if type(value) is float]
        fits = []
        for (weight, bias), scale, eps in itertools.product(
            dict.fromkeys(itertools.permutations((*affine, None, None)[:2])), _SCALES, [*numbers, 1e-5, 1e-3]
        ):
            plain = Formula(weight, bias, scale, eps, "identity", 0.0)
            for activation in _ACTIVATIONS:
                for parameter in [*numbers, 1.0, 0.01, 0.1, 0.2] if activation in ("leaky_relu", "elu") else [0.0]:
                    formula = replace(plain, activation=activation, parameter=parameter)
                    fits.append(
                        (float((formula(self.given, x, mean, var) - y).square().mean().nan_to_num(1e9)), formula)
                    )
        limit = max(1e-4, 8 * torch.finfo(self.given[self.x].dtype).eps) ** 2
        return (formula for error, formula in sorted(fits, key=lambda fit: fit[0]) if error < limit)

    def agrees(self, repair: SafeFusedNorm) -> bool:
        shape = [1] * self.given[self.x].dim()
        shape[self.axis] = -1
        one = self.given[self.x].movedim(self.axis, -1).flatten(0, -2)[0].view(shape)
        results = []
        for method in (repair.__call__, repair.reference):
            given = self.fresh({self.x: one})
            leaves = [
                given[k].requires_grad_()
                for k in (self.x, *self.vectors)
                if k not in (repair.roles.mean, repair.roles.var)
            ]
            try:
                with torch.enable_grad():
                    y = call_with(functools.partial(method, None, self.call), {**given, self.x: leaves[0].clone()})
                    results.append([y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)])
            except Exception as error:
                raise_if_machines(error)
                return False
        tolerance = max(1e-3, 16 * torch.finfo(one.dtype).eps)
        return all(torch.allclose(a, b, rtol=tolerance, atol=tolerance) for a, b in zip(*results, strict=True))
