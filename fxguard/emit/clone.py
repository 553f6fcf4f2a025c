"""Copy a model's structure without copying its weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from ..core import private
from .hooks import cell_values, copy_function
from .patch import RepairedMethod
from .plain import is_emitted, parametrized_as, plain_class, plain_state
from .views import BufferView, InheritedHook, NormParameters

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set, deque)


def clone(model: nn.Module) -> nn.Module:
    """New module objects for the whole model, each with its own tables of weights, children and hooks.

    What is in those tables is shared, and so is every attribute that does not point back at a module.
    """
    return _Cloner(model).remap(model)


class _Cloner:
    def __init__(self, model: nn.Module) -> None:
        self.members = {id(module) for module in (model, *model.modules())}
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
        if kind in _CONTAINERS:
            return self.container(value, depth)
        if isinstance(value, torch.Tensor):
            return value
        if isinstance(value, nn.Module):
            return self.module(value) if id(value) in self.members else value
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
        old = list(value.values() if isinstance(value, dict) else value)
        new = [self.remap(item, depth) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            result = value.copy()
            result.update(zip(value, new, strict=True))
            return result
        return deque(new, value.maxlen) if isinstance(value, deque) else type(value)(new)

    def module(self, module: nn.Module) -> nn.Module:
        if private.is_scripted(module):
            return module
        foreign = isinstance(module, fx.GraphModule) and not is_emitted(module)
        result = self.memo[id(module)] = object.__new__(type(module) if foreign else _own_class(module))
        state = dict(vars(module)) if foreign else plain_state(module)
        for name in private.table_names(module):  # first, so that a hook's handle follows its table
            self.alive.append(state[name])
            self.memo[id(state[name])] = self.table(name, state[name])
        vars(result).update({key: self.remap(value) for key, value in state.items()})
        for slot in slots_of(type(module)):
            with contextlib.suppress(AttributeError):  # it is not set
                slot.__set__(result, self.remap(slot.__get__(module)))
        private.forget_compiled_call(result)
        if isinstance(module, private.BatchNormBase):
            parameters, buffers = state[private.PARAMETERS], state[private.BUFFERS]
            vars(result)[private.PARAMETERS] = NormParameters(result, parameters, buffers)
            vars(result)[private.BUFFERS] = buffers
        return result

    def table(self, name: str, table: Any) -> Any:
        if type(table) in _CONTAINERS and not table:  # each module has a dozen, so they are most of the work
            return type(table)()
        if name == private.BUFFERS and table:
            return BufferView(table)
        result = copy.copy(self.container(table, 0))
        if name not in private.CALL_HOOKS:
            return result
        for key, hook in table.items():
            # torch finds its own hooks, such as pruning's, by their type.
            is_torchs = type(hook).__module__.startswith("torch.")
            if result[key] is hook and not is_torchs and type(hook) is not InheritedHook:
                result[key] = InheritedHook(hook, table, key)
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
        if not simple or isinstance(value, ModuleType) or depth >= 1:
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


def _own_class(module: nn.Module) -> type[nn.Module]:
    if isinstance(module, fx.GraphModule):
        return plain_class(module)
    return parametrized_as(module, parametrize.type_before_parametrizations(module))


def slots_of(cls: type) -> list[Any]:
    declaring = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [slot for base in declaring for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
