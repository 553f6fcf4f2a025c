"""Copy a model's structure without copying its weights."""

from __future__ import annotations

import contextlib
import copy
import functools
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.utils import parametrize

from ..core import private
from .hooks import cell_values, copy_function
from .identity import AsOriginal, ModuleSearch
from .patch import RepairedMethod
from .plain import is_emitted, parametrized_as, plain_class, plain_state
from .views import BufferView, InheritedHook

_ATOMS = frozenset({type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size})
_CONTAINERS = (dict, OrderedDict, defaultdict, list, tuple, set, deque)


def clone(model: nn.Module) -> nn.Module:
    """New module objects for the whole model, each with its own tables of weights, children and hooks.

    What is in those tables is shared, and so is every attribute that does not point back at a module.
    """
    cloner = _Cloner(model)
    result = cloner.remap(model)
    cloner.fill_hook_tables()
    return result


class _Cloner:
    def __init__(self, model: nn.Module) -> None:
        self.members = {id(module): module for module in (model, *model.modules())}
        self.hook_tables: list[tuple[nn.Module, dict[int, Any], dict[int, Any]]] = []  # the original's, and the copy's
        self.search = ModuleSearch(self.members)
        self.memo: dict[int, Any] = {}
        self.alive: list[Any] = []

    def remap(self, value: Any, depth: int = 0) -> Any:
        """`depth` counts the plain objects passed through since the last module."""
        if type(value) is int and value in self.members:  # as in a table of names by `id(module)`
            return id(self.remap(self.members[value]))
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
        old = [*value, *value.values()] if isinstance(value, dict) else list(value)
        new = [self.remap(item, depth) for item in old]
        if all(a is b for a, b in zip(old, new, strict=True)):
            return value
        if isinstance(value, dict):
            result = value.copy()
            result.clear()
            result.update(zip(new[: len(value)], new[len(value) :], strict=True))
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
            self.memo[id(state[name])] = self.table(module, name, state[name])
        vars(result).update({key: self.remap(value) for key, value in state.items()})
        copy_slots(module, result, self.remap)
        private.forget_compiled_call(result)
        return result

    def table(self, module: nn.Module, name: str, table: Any) -> Any:
        if type(table) in _CONTAINERS and not table:  # each module has a dozen, so they are most of the work
            return type(table)()
        if name == private.BUFFERS and table:
            return BufferView(table)
        if name in private.CALL_HOOKS:
            self.hook_tables.append((module, table, type(table)()))
            return self.hook_tables[-1][2]
        return copy.copy(self.container(table, 0))

    def fill_hook_tables(self) -> None:
        """This comes last, when it is known which objects are part of the model and have been copied with it."""
        for module, table, copied in self.hook_tables:
            for key, hook in table.items():
                if type(hook).__module__.startswith("torch."):  # torch finds its own, such as pruning's, by their type
                    copied[key] = self.remap(hook)
                elif type(hook) is InheritedHook:
                    copied[key] = InheritedHook(self.hook(hook.hook, module), hook.table, hook.key)
                elif self.is_part_of_the_model(hook):
                    copied[key] = self.hook(hook, module)
                else:
                    copied[key] = InheritedHook(self.hook(hook, module), table, key)

    def is_part_of_the_model(self, hook: Any) -> bool:
        owner = hook.__self__ if type(hook) is MethodType else hook
        return self.copied(owner) is not owner

    def hook(self, hook: Any, module: nn.Module) -> Any:
        """What the copy of `module` calls in place of a hook."""
        if type(hook) is AsOriginal:
            pairs = [(original, self.remap(twin)) for original, twin in hook.pairs]
            return AsOriginal(hook.hook, pairs, list(map(self.remap, hook.parents)))
        moved = self.moved_hook(hook)
        if id(module) not in self.search.known_to(moved) and not self.search.held_by(moved):
            return moved
        hook = moved if self.is_part_of_the_model(hook) else hook  # any other stays the object that the user holds
        own, held = self.search.known_to(hook) & {id(module)}, self.search.held_by(hook)
        pairs = [(self.members[key], self.remap(self.members[key])) for key in own | held]
        return AsOriginal(hook, pairs, list(map(self.remap, self.parents[id(module)])) if own else [])

    @functools.cached_property
    def parents(self) -> dict[int, list[nn.Module]]:
        found = defaultdict(list)
        for module in self.members.values():
            for child in nn.Module.children(module):
                found[id(child)].append(module)
        return found

    def moved_hook(self, hook: Any) -> Any:
        """The hook for the copy's modules, as far as that takes no copy of an object that is not the model's."""
        if type(hook) is functools.partial:
            args = [self.copied(value) for value in hook.args]
            keywords = {name: self.copied(value) for name, value in hook.keywords.items()}
            function = self.moved_hook(hook.func)
            old, new = (hook.func, *hook.args, *hook.keywords.values()), (function, *args, *keywords.values())
            is_same = all(a is b for a, b in zip(old, new, strict=True))
            return hook if is_same else functools.partial(function, *args, **keywords)
        if type(hook) is MethodType:
            owner = self.copied(hook.__self__)
            return hook if owner is hook.__self__ else MethodType(hook.__func__, owner)
        return self.closure(hook) if type(hook) is FunctionType else self.copied(hook)

    def copied(self, value: Any) -> Any:
        return self.memo.get(id(value), value)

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


def copy_slots(source: Any, target: Any, convert: Callable[[Any], Any] = lambda value: value) -> None:
    for slot in slots_of(type(source)):
        with contextlib.suppress(AttributeError):  # it is not set
            slot.__set__(target, convert(slot.__get__(source)))


def slots_of(cls: type) -> list[Any]:
    declaring = [base for base in cls.__mro__ if "__slots__" in vars(base)]
    return [slot for base in declaring for slot in vars(base).values() if isinstance(slot, MemberDescriptorType)]
