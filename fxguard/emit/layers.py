"""Repairs of a whole layer. The layer carries them, and a node of its parent's graph shows them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode

from ..core import private
from ..repair import Function, Repair
from .hooks import NodeTarget
from .patch import repairs_in


def is_stock(module: nn.Module) -> bool:
    """Whether this is one of torch's own layers, which tools know by its exact class and never look inside."""
    return type_before_parametrizations(module).__module__.startswith("torch.") and not isinstance(
        module, nn.Sequential
    )


def carries_repairs(layer: nn.Module) -> bool:
    return private.REPLICATE in vars(layer)


def own_repairs(module: nn.Module) -> list[Repair]:
    """The repairs in the module's own methods, and any that is its attribute, as in a layer of `fxguard.nn`."""
    built_in = [value for value in vars(module).values() if issubclass(type(value), Repair)]
    return [*built_in, *_unwrapped(repairs_in(module))]


def _unwrapped(repairs: Sequence[Repair]) -> list[Repair]:
    return [inner for repair in repairs for inner in (repair.repairs if isinstance(repair, InAnyLayer) else [repair])]


def layer_repairs(layer: nn.Module) -> list[Repair]:
    """The repairs that the layer's node stands for: those of one of torch's layers, or of a class derived from one."""
    if isinstance(layer, fx.GraphModule):
        return []
    has_stock_forward = any(
        base.__module__.startswith("torch.nn.") and "forward" in vars(base) and base not in (nn.Module, nn.Sequential)
        for base in type(layer).__mro__
    )
    repairs = _unwrapped(repairs_in(layer))
    if is_stock(layer):
        return repairs
    return [repair for repair in repairs if has_stock_forward and type(repair).suits is not Repair.suits]


class RepairedLayer(NodeTarget):
    """Calls the layer that is its first argument, and that carries the repairs."""

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        return layer(*args, **kwargs)


class InAnyLayer(Repair):
    """Gives a layer that was swapped in each repair that suits the layer itself, or a torch function that it calls."""

    def __init__(self, repairs: Sequence[Repair]) -> None:
        self.repairs = repairs

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        with _Repairing(module, self.repairs):
            return _with_repairs(call, module, module, self.repairs)(*args, **kwargs)


class _Repairing(TorchFunctionMode):
    def __init__(self, layer: nn.Module, repairs: Sequence[Repair]) -> None:
        super().__init__()
        self.layer, self.repairs = layer, repairs

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return _with_repairs(func, func, self.layer, self.repairs)(*args, **(kwargs or {}))


def _with_repairs(call: Function, callee: Function, layer: nn.Module, repairs: Sequence[Repair]) -> Function:
    for repair in repairs:
        if repair.suits(callee):
            call = functools.partial(repair.__call__, layer, call)
    return call
