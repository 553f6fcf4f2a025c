"""Put repairs back into a copy whose class has its own way to restore its state, and may build new layers there.

Saved models name `Reducer` and `restore_plain` by their import paths.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from ..repair import Plan
from .layers import carries_repairs
from .names import LAYERS, original_class
from .patch import Attachment, install, plan_of
from .plain import derive
from .swaps import hand_over, keep_repairs

_COPYING = ("__getstate__", "__setstate__", "__reduce__", "__reduce_ex__", "__deepcopy__")


def at_risk(model: nn.Module) -> Plan:
    """The repairs that a copy of the model may lose."""
    classes = {original_class(module) for module in model.modules()}
    is_stock = not any(_overrides(cls, name) for cls in classes for name in _COPYING)
    return () if is_stock else plan_of(model)


def _overrides(cls: type, name: str) -> bool:
    """torch's own classes keep their layers."""
    return any(name in vars(base) for base in cls.__mro__ if not base.__module__.startswith(("torch.", "builtins")))


def install_again(copy: nn.Module, plan: Plan) -> None:
    """Give the plan's repairs to those modules of a copy that have come back without any."""
    bare = {path for path, module in copy.named_modules() if not carries_repairs(module)} if plan else ()
    install(copy, [(site, repair) for site, repair in plan if site.module in bare])
    layers = vars(copy).pop(LAYERS, {})
    for path, module in copy.named_modules() if layers else ():
        hand_over([("", repair) for repair in layers.get(path, ())], module)
    if plan or layers:
        keep_repairs(copy)
        keep_in_copies(copy)


def keep_in_copies(model: nn.Module) -> None:
    """Protect the repairs below each module that has a `__setstate__` of its own. One with a graph does that itself."""
    for module in model.modules():
        if _overrides(original_class(module), "__setstate__") and plan_of(module):
            vars(module)["__reduce_ex__"] = Reducer(module)


class Reducer(Attachment):
    """The `__reduce_ex__` of a module that keeps its class. pickle and `copy` look for that on the instance first."""

    def __call__(self, protocol: Any) -> Any:
        module, cls = self.module, type(self.module)
        if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
            return cls.__reduce_ex__(module, protocol)
        return restore_plain, (cls, plan_of(module)), module.__getstate__()


def restore_plain(cls: type[nn.Module], plan: Plan) -> nn.Module:
    """An empty module that takes its state as `cls` does, and is then given any repairs that it lacks."""

    def set_state(module: Any, state: Any) -> None:
        object.__setattr__(module, "__class__", cls)
        module.__setstate__(state)
        install_again(module, plan)

    return object.__new__(derive(cls, {"__setstate__": set_state}))
