"""Look for NaN and infinity in what a run leaves behind."""

from __future__ import annotations

import math
from collections import deque
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..core import tree

_DEPTH = 4  # of containers and plain objects below a module; they may hold cycles, or a whole trainer


def non_finite(model: nn.Module, output: Any, original: nn.Module) -> dict[str, bool]:
    """The outputs, buffers and gradients that are not finite, each with whether it is NaN.

    A buffer that is not finite in `original` either does not count.
    """
    named = [(tree.spell("output", path), leaf) for path, leaf in tree.leaves(output)]
    named += [(f"buffer {name}", buffer) for name, buffer in model.named_buffers()]
    named += [(f"the gradient of {name}", p.grad) for name, p in model.named_parameters()]
    found = {name: _has_nan(value) for name, value in named if not _is_finite(value)}
    before = dict(original.named_buffers()) if found else {}
    return {name: nan for name, nan in found.items() if _is_finite(before.get(name.removeprefix("buffer ")))}


def stored_nans(model: nn.Module) -> list[Any]:
    """The tensors and numbers with a NaN in the modules' attributes, and in the plain objects among those."""
    found: list[Any] = []
    level = [value for module in model.modules() for value in vars(module).values()]
    for _ in range(_DEPTH):
        found += filter(_has_nan, level)
        level = [item for holder in level for item in _contents(holder)]
    return found


def _contents(holder: Any) -> list[Any]:
    kind = type(holder)
    if issubclass(kind, (torch.Tensor, nn.Module, type, ModuleType)):
        return []
    if issubclass(kind, (list, tuple, deque)):
        return list(holder)
    if issubclass(kind, dict):
        return list(holder.values())
    return list(vars(holder).values()) if kind.__dictoffset__ else []


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value) or value.is_nested or value.is_meta:
        return True
    if not value.is_floating_point() or value.layout != torch.strided or value.dtype.itemsize < 2:
        return True
    return bool(value.detach().sum().isfinite() or value.isfinite().all())  # the sum needs no memory


def _has_nan(value: Any) -> bool:
    if _is_finite(value):
        return False
    return math.isnan(value) if isinstance(value, float) else bool(value.isnan().any())
