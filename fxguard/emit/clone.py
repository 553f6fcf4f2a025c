"""Copy a model's structure without copying its weights."""

from __future__ import annotations

import copy
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn

from .graph import PatchedModule, plain_class, plain_state
from .patch import RepairedMethod, cell_values, copy_function

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_MAPPINGS = (dict, OrderedDict, defaultdict)


def clone(model: nn.Module, substitute: Callable[[torch.Tensor], torch.Tensor] | None = None) -> nn.Module:
    """New module objects for the whole model.

    Without `substitute` the copy shares all that does not point back at a module: parameters, buffers, hooks and
    attributes. With it, tensors are replaced and containers and simple objects are copied too, so that running the
    copy leaves the model as it was.
    """
    return _Cloner(model, substitute).remap(model)


class _Cloner:
    def __init__(self, model: nn.Module, substitute: Callable[[torch.Tensor], torch.Tensor] | None) -> None:
        self.substitute = substitute
        self.members = {id(module) for module in model.modules()}
        self.memo: dict[int, Any] = {}
        self.alive: list[Any] = []

    def remap(self, value: Any, depth: int = 0) -> Any:
        """`depth` counts the plain objects passed through since the last module."""
        if type(value) in _ATOMS:
            return value
        if id(value) not in self.memo:
            self.memo[id(value)] = value  # what a cycle sees
            self.alive.append(value)
            self.memo[id(value)] = self.convert(value, depth)
        return self.memo[id(value)]

    def convert(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _MAPPINGS or kind in (list, tuple, set, deque):
            return self.container(value, depth)
        if isinstance(value, torch.Tensor):
            return self.substitute(value) if self.substitute else value
        if isinstance(value, nn.Module):
            return self.module(value) if id(value) in self.members or (self.substitute and not depth) else value
        if kind is RepairedMethod:
            return value.moved_to(self.remap(value.module), self.remap)
        if kind is MethodType:
            owner = self.remap(value.__self__, depth)
            return value if owner is value.__self__ else MethodType(value.__func__, owner)
        if kind is functools.partial:
            parts = (value.func, value.args, value.keywords)
            function, args, kwargs = new = self.remap(parts, depth + 1)
            return value if new is parts else functools.update_wrapper(kind(function, *args, **kwargs), value, ())
        if kind is FunctionType:
            return self.closure(value)
        if kind is weakref.ref:
            target = value()
            known = id(target) in self.members or id(target) in self.memo
            return weakref.ref(self.remap(target)) if known and target is not None else value
        return self.plain_object(value, depth)

    def container(self, value: Any, depth: int) -> Any:
        if not value:
            return value.copy() if self.substitute and type(value) is not tuple else value
        old = list(value.values() if isinstance(value, dict) else value)
        new = [self.remap(item, depth) for item in old]
        if not self.substitute and all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            result = value.copy()
            result.update(zip(value, new, strict=True))
            return result
        return deque(new, value.maxlen) if isinstance(value, deque) else type(value)(new)

    def module(self, module: nn.Module) -> nn.Module:
        if isinstance(module, torch.jit.ScriptModule):
            return copy.deepcopy(module) if self.substitute else module
        foreign = isinstance(module, fx.GraphModule) and not isinstance(module, PatchedModule) and not self.substitute
        result = self.memo[id(module)] = object.__new__(type(module) if foreign else plain_class(module))
        state = dict(vars(module)) if foreign else plain_state(module)
        state.pop("_compiled_call_impl", None)  # it is bound to the original
        vars(result).update({key: self.remap(value) for key, value in state.items()})
        if not self.substitute:  # even when empty, so that a child added to the copy is the copy's alone
            vars(result)["_modules"] = dict(vars(result)["_modules"])
        return result

    def closure(self, function: FunctionType) -> FunctionType:
        """Hooks and lambdas often close over the module that holds them."""
        values = cell_values(function)
        points_back = [id(v.__self__ if type(v) is MethodType else v) in self.members for v in values]
        if not any(points_back):
            return function
        cells = zip(function.__closure__ or (), values, points_back, strict=True)
        return copy_function(function, function.__code__, [CellType(self.remap(v)) if p else c for c, v, p in cells])

    def plain_object(self, value: Any, depth: int) -> Any:
        kind: Any = type(value)
        simple = kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and not hasattr(kind, "__slots__")
        if not simple or isinstance(value, ModuleType) or depth >= (2 if self.substitute else 1):
            return value
        state = getattr(value, "__dict__", None)
        if type(state) is not dict or kind.__module__ in ("logging", "threading", "queue"):
            return value
        new = self.container(state, depth + 1)
        if new is state:
            return value
        result = object.__new__(kind)
        vars(result).update(new)
        return result
