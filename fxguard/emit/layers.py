"""Repairs of a whole layer. The layer carries them, and its node gives them to any other that takes its place."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import fx, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.overrides import TorchFunctionMode

from ..core import private
from ..repair import Function, Plan, Repair, Site
from .hooks import NodeTarget
from .names import LAYERS
from .patch import repairs_in


def is_stock(module: nn.Module) -> bool:
    """Whether this is one of torch's own layers, which tools know by its exact class and never look inside."""
    return type_before_parametrizations(module).__module__.startswith("torch.") and not isinstance(
        module, nn.Sequential
    )


def carries_repairs(layer: nn.Module) -> bool:
    return private.REPLICATE in vars(layer)


def layer_repairs(layer: nn.Module) -> list[Repair]:
    """The repairs that the layer's node stands for: those of one of torch's layers, or of a class derived from one."""
    if isinstance(layer, fx.GraphModule):
        return []
    has_stock_forward = any(
        base.__module__.startswith("torch.nn.") and "forward" in vars(base) and base not in (nn.Module, nn.Sequential)
        for base in type(layer).__mro__
    )
    repairs: list[Repair] = []
    for repair in repairs_in(layer):
        repairs += repair.repairs if isinstance(repair, InAnyLayer) else [repair]
    if is_stock(layer):
        return repairs
    return [repair for repair in repairs if has_stock_forward and type(repair).suits is not Repair.suits]


class RepairedLayer(NodeTarget):
    """Calls the layer that is its first argument."""

    def __call__(self, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        if private.REPLICATE in getattr(layer, "__dict__", ()):  # `carries_repairs`, less the cost of a call
            return layer(*args, **kwargs)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, fx.Proxy):
                return argument.tracer.create_proxy("call_function", self, (layer, *args), kwargs)
        return InAnyLayer(self.repairs)(layer, layer, *args, **kwargs)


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


def swapped_layers(module: nn.Module) -> dict[str, Sequence[Repair]]:
    """The layers of the module's graph that have only their node to repair them, by path."""
    found = {}
    for path, repairs in vars(module).get(LAYERS, {}).items():
        try:
            layer = module.get_submodule(path)
        except AttributeError:  # it has been removed
            continue
        if not carries_repairs(layer):
            found[path] = repairs
    return found


class _Lent:
    """The forward of a swapped layer, for as long as the Python forward runs in place of the layer's node."""

    def __init__(self, layer: nn.Module, repairs: Sequence[Repair]) -> None:
        self.layer, self.repair = layer, InAnyLayer(repairs)
        self.forward, self.was_own = layer.forward, "forward" in layer.__dict__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.repair(self.layer, self.forward, *args, **kwargs)


def lend_repairs(module: nn.Module, *_: Any) -> None:
    for path, repairs in swapped_layers(module).items():
        layer = module.get_submodule(path)
        if not isinstance(layer.forward, _Lent):
            layer.__dict__["forward"] = _Lent(layer, repairs)


def take_repairs_back(module: nn.Module, *_: Any) -> None:
    for layer in map(module.get_submodule, swapped_layers(module)):
        lent = layer.forward
        if isinstance(lent, _Lent) and lent.was_own:
            layer.__dict__["forward"] = lent.forward
        elif isinstance(lent, _Lent):
            layer.__dict__.pop("forward", None)


def stand_in_for_nodes(model: nn.Module) -> None:
    """Make a copy of the model that has no graphs repair its swapped layers just when the model does."""
    for module in filter(swapped_layers, model.modules()):
        module.register_forward_pre_hook(lend_repairs)
        module.register_forward_hook(take_repairs_back, always_call=True)


def for_swapped_layers(model: nn.Module) -> Plan:
    """What lets each swapped layer carry the repairs of its node."""
    return [
        (Site(f"{prefix}.{path}".lstrip(".")), InAnyLayer(repairs))
        for prefix, module in model.named_modules()
        for path, repairs in swapped_layers(module).items()
    ]
