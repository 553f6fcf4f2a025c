"""Find out by experiment whether a kernel is a fused BatchNorm, and what it computes."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxguard.rules import Kernel
from fxguard.rules.arguments import Key, by_key, call_with

from .fused import ACTIVATIONS, SCALES, Formula, Roles, SafeFusedNorm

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
        self.kernel, self.call = kernel, getattr(kernel.function, "apply", kernel.function)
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
        candidates: list[Formula | None] = [None] if flags else []
        candidates += itertools.islice(self.formulas(roles, y), 1)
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
            dict.fromkeys(itertools.permutations((*affine, None, None)[:2])), SCALES, [*numbers, 1e-5, 1e-3]
        ):
            plain = Formula(weight, bias, scale, eps, "identity", 0.0)
            for activation in ACTIVATIONS:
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
                with self.kernel.running(), torch.enable_grad():
                    y = call_with(functools.partial(method, None, self.call), {**given, self.x: leaves[0].clone()})
                    results.append([y, *torch.autograd.grad(y.sum(), leaves, materialize_grads=True)])
            except Exception:
                return False
        tolerance = max(1e-3, 16 * torch.finfo(one.dtype).eps)
        return all(torch.allclose(a, b, rtol=tolerance, atol=tolerance) for a, b in zip(*results, strict=True))
