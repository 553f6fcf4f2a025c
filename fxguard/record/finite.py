"""Look for NaN and infinity in what a run leaves behind."""

from __future__ import annotations

import cmath
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..contract.records import Product, Role
from ..core import contents, private, tree
from ..steps.stepper import Stepped, Stepper


def non_finite(
    model: nn.Module, output: Any, original: nn.Module, is_unchanged: Callable[[torch.Tensor], bool]
) -> dict[Product, bool]:
    """Return the outputs, state and gradients that are not finite, each with whether it is NaN.

    State that is not finite in `original` either does not count. Nor does what a step has merely put by, such as a
    figure in a list: with the loss at hand, any harm that it does shows there.
    """
    found = {}
    for path, value in contents.numbers(output):
        if not is_finite(value) and not (isinstance(output, Stepped) and output.is_figure(path, value)):
            found[Product(tree.spell("output", path), Role.RESULT)] = _has_nan(value)
    spoilt = {}
    for product, value in _state(model):
        if not (isinstance(value, torch.Tensor) and is_unchanged(value)) and not is_finite(value):
            spoilt[product] = _has_nan(value)
    if spoilt:
        before = {product: is_finite(value) for product, value in _state(original) if product in spoilt}
        for product, is_nan in spoilt.items():
            is_kept_figure = isinstance(model, Stepper) and product.role is Role.ATTRIBUTE and product not in before
            if before.get(product, True) and not is_kept_figure:
                found[product] = is_nan
    if isinstance(model, Stepper) and model.scales_gradients:
        return found
    for name, parameter in model.named_parameters():
        if not is_finite(parameter.grad):
            found[Product(f"the gradient of {name}", Role.PARAMETER, _owner(name))] = _has_nan(parameter.grad)
    return found


def stored_nans(model: nn.Module) -> list[Any]:
    """Return the tensors and numbers with a NaN in the modules' state."""
    return [value for _, value in _state(model) if _has_nan(value)]


def _state(model: nn.Module) -> Iterator[tuple[Product, torch.Tensor | float]]:
    for name, buffer in model.named_buffers():
        yield Product(f"buffer {name}", Role.BUFFER, _owner(name)), buffer
    for name, parameter in model.named_parameters():
        yield Product(f"parameter {name}", Role.PARAMETER, _owner(name)), parameter
    seen: set[int] = set()
    for path, module in model.named_modules():
        for name, attribute in private.own_attributes(module):
            for inner, value in contents.inside(attribute, (), seen):
                if isinstance(value, (torch.Tensor, float)):
                    spelt = tree.spell(f"{path}.{name}".lstrip("."), inner)
                    yield Product(f"attribute {spelt}", Role.ATTRIBUTE, path), value


def _owner(name: str) -> str:
    return name.rpartition(".")[0]


def can_be_non_finite(tensor: torch.Tensor) -> bool:
    """Whether `isfinite` means something for this tensor, and torch can compute it."""
    if nn.parameter.is_lazy(tensor) or tensor.is_nested or tensor.is_meta or tensor.layout != torch.strided:
        return False
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.dtype.itemsize > 1


def is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if not isinstance(value, torch.Tensor):
        return True
    with private.unwatched(value):
        if not can_be_non_finite(value):
            return True
        total = value.data.sum()  # which needs no memory
        return cmath.isfinite(total.item()) or bool(value.isfinite().all())


def _has_nan(value: Any) -> bool:
    if is_finite(value):
        return False
    return math.isnan(value) if isinstance(value, float) else bool(value.isnan().any())
