"""Put repairs back into a copy whose class has its own way to restore its state, and may build new layers there.

Saved models name the classes here, `rebuild` and `restore_plain` by their import paths.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from ..core import private
from ..repair import Plan
from .layers import carries_repairs
from .names import LAYERS, original_class
from .patch import Attachment, install, plan_of
from .plain import derive, is_emitted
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
    """Protect the repairs at and below each module whose class has its own way to be copied."""
    for module in model.modules():
        own_ways = {name for name in _COPYING if _overrides(original_class(module), name)}
        if own_ways & {"__setstate__", "__reduce__", "__reduce_ex__"} and plan_of(module):
            vars(module)["__reduce_ex__"] = Reducer(module)
        if "__deepcopy__" in own_ways and plan_of(module):
            vars(module)["__deepcopy__"] = DeepCopier(module)


class Reducer(Attachment):
    """The `__reduce_ex__` of a module. pickle and `copy` look for that on the instance first."""

    def __call__(self, protocol: Any) -> Any:
        module, cls = self.module, type(self.module)
        if is_emitted(module):  # it sees to its repairs itself
            return cls.__reduce_ex__(module, protocol)
        if not _overrides(cls, "__reduce__") and not _overrides(cls, "__reduce_ex__"):
            return restore_plain, (cls, plan_of(module)), module.__getstate__()
        recipe = cls.__reduce_ex__(module, protocol)
        return recipe if isinstance(recipe, str) else (rebuild, (*recipe[:2], plan_of(module)), *recipe[2:])


class DeepCopier(Attachment):
    """The `__deepcopy__` of a module."""

    def __call__(self, memo: dict[int, Any]) -> nn.Module:
        cls: Any = type(self.module)
        result = cls.__deepcopy__(self.module, memo)
        install_again(result, plan_of(self.module))
        return result


def rebuild(build: Callable[..., nn.Module], arguments: Sequence[Any], plan: Plan) -> nn.Module:
    """What the first two parts of a class's own `__reduce__` give, with any repairs that it lacks."""
    module = build(*arguments)
    if private.CHILDREN in vars(module):  # otherwise it is still empty, and its state has the repaired layers
        install_again(module, plan)
    return module


def restore_plain(cls: type[nn.Module], plan: Plan) -> nn.Module:
    """An empty module that takes its state as `cls` does, and is then given any repairs that it lacks."""

    def set_state(module: Any, state: Any) -> None:
        object.__setattr__(module, "__class__", cls)
        module.__setstate__(state)
        install_again(module, plan)

    return object.__new__(derive(cls, {"__setstate__": set_state}))
