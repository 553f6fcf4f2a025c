"""Run a hook that knows the original's modules by identity, as by a dict of their names, on the patched model.

The patched model's modules are other objects. So such a hook is given the original module, which has the patched one's
attributes for as long as the hook runs. Saved models name `AsOriginal` by its import path.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from ..core import private
from ..core.code import is_users_file
from .calls import nested_code
from .hooks import cell_values

_MOST_DEPTH = 8  # from a hook to a module: a decorator, a method, its object, a list, a record, and some to spare
_MOST_ITEMS = 100_000  # a larger container holds data
_lock = threading.Lock()
_own_attributes: dict[int, dict[str, Any]] = {}  # of each original that now has another module's, by its id
_borrowers = Counter[int]()  # how many hooks are running on it


class AsOriginal:
    """Calls a hook as if the patched model's modules were the original's."""

    def __init__(
        self, hook: Callable[..., Any], pairs: Sequence[tuple[nn.Module, nn.Module]], parents: Sequence[nn.Module]
    ) -> None:
        """Each pair has an original and its twin in the patched model. `parents` hold the twin that has the hook."""
        self.hook, self.pairs, self.parents = hook, pairs, parents
        self.uses_attributes = len(pairs) > 1 or _uses_attributes_of_its_module(hook)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        originals = [original for original, twin in self.pairs if module is twin]
        if not originals:
            return self.call_exchanged(module, *args, **kwargs)
        original = originals[0]
        # The exchange breaks Dynamo's graph, and most hooks only look the module up.
        if torch.compiler.is_dynamo_compiling() and not self.uses_attributes and original.training == module.training:
            return self.hook(original, *args, **kwargs)
        return self.call_exchanged(original, *args, **kwargs)

    def call_exchanged(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.call_exchanged)(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            for original, twin in self.pairs:
                stack.enter_context(_with_attributes_of(twin, original))
                for parent in self.parents:  # for a test such as `module is model.head`
                    stack.enter_context(_in_place_of(twin, original, private.child_slots(parent)))
            return self.hook(*args, **kwargs)


def _uses_attributes_of_its_module(hook: Any, position: int = 0) -> bool:
    """Whether the hook's own code may read or write an attribute of its argument at that position."""
    if type(hook) is functools.partial:
        return _uses_attributes_of_its_module(hook.func, position + len(hook.args))
    if type(hook) is not FunctionType:
        method = hook.__func__ if type(hook) is MethodType else type(hook).__call__
        return type(method) is not FunctionType or _uses_attributes_of_its_module(method, position + 1)
    code = hook.__code__
    if position >= code.co_argcount or {"getattr", "setattr", "vars"}.intersection(code.co_names):
        return True
    for load, use in itertools.pairwise(dis.get_instructions(code)):
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)  # one step may load two
        if loaded == (code.co_varnames[position],) and use.opname.endswith(("_ATTR", "_METHOD")):
            return True
    return False


@contextlib.contextmanager
def _with_attributes_of(twin: nn.Module, original: nn.Module) -> Iterator[None]:
    """Hooks may nest or run in several threads, and the last to end gives the original its own attributes back."""
    key = id(original)
    with _lock:
        _own_attributes.setdefault(key, vars(original))
        _borrowers[key] += 1
    try:
        object.__setattr__(original, "__dict__", vars(twin))
        yield
    finally:
        with _lock:
            _borrowers[key] -= 1
            if not _borrowers[key]:
                del _borrowers[key]
                object.__setattr__(original, "__dict__", _own_attributes.pop(key))


@contextlib.contextmanager
def _in_place_of(twin: nn.Module, original: nn.Module, children: dict[str, Any]) -> Iterator[None]:
    names = [name for name, child in children.items() if child is twin]
    children.update(dict.fromkeys(names, original))  # unlike an assignment, this is not taken for a swap
    try:
        yield
    finally:
        children.update({name: twin for name in names if children.get(name) is original})


class ModuleSearch:
    """Finds the modules of one model that a hook can reach without its arguments. Modules go by their ids."""

    def __init__(self, members: Collection[int]) -> None:
        self.members = members
        self.found: dict[tuple[int, bool], tuple[Any, frozenset[int]]] = {}  # the value keeps its id taken

    def known_to(self, hook: Any) -> frozenset[int]:
        """All of them, also as the keys of a dict and as the results of `id`."""
        return self._search(hook, True, _MOST_DEPTH)

    def held_by(self, hook: Any) -> frozenset[int]:
        """Those in a variable or an attribute, through which the hook may read or write the model's state."""
        return self._search(hook, False, _MOST_DEPTH)

    def _search(self, value: Any, in_containers: bool, depth: int) -> frozenset[int]:
        kind = type(value)
        if kind is int:
            return frozenset([value] if in_containers and value in self.members else [])
        if issubclass(kind, nn.Module) and id(value) in self.members:
            return frozenset([id(value)])
        if not depth or value is None or issubclass(kind, (str, float, torch.Tensor, nn.Module, ModuleType)):
            return frozenset()
        key = id(value), in_containers
        if key not in self.found:
            self.found[key] = value, frozenset()  # what a cycle sees
            parts = [*_named_parts(value), *(_items(value) if in_containers else ())]
            self.found[key] = value, frozenset().union(*(self._search(p, in_containers, depth - 1) for p in parts))
        return self.found[key][1]


def _items(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, (dict, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)):
        return [*value, *value.values()] if len(value) <= _MOST_ITEMS else []
    is_collection = issubclass(kind, (list, tuple, set, frozenset, deque, weakref.WeakSet))
    return list(value) if is_collection and len(value) <= _MOST_ITEMS else []


def _named_parts(value: Any) -> list[Any]:
    """What a function or an object holds in its variables and attributes."""
    kind = type(value)
    if kind is FunctionType:
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*cell_values(value), *defaults, *_globals_named_by(value)]
    if kind is MethodType:
        return [value.__func__, value.__self__]
    if kind is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if kind is weakref.ref:
        return [value()]
    if issubclass(kind, type):
        classes = [cls for cls in value.__mro__ if not cls.__module__.startswith(("builtins", "torch."))]
        return [part for cls in classes for part in vars(cls).values()]
    if kind in (staticmethod, classmethod):
        return [value.__func__]
    if not kind.__dictoffset__ or kind.__module__.startswith(("logging", "threading", "weakref", "torch.")):
        return []
    return [kind, *object.__getattribute__(value, "__dict__").values()]


def _globals_named_by(function: FunctionType) -> list[Any]:
    """With those of other Python modules, as in `registry.NAMES`. A library's globals do not know the user's model."""
    if not is_users_file(function.__code__.co_filename):
        return []
    names = {name for code in nested_code(function.__code__) for name in code.co_names}
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    spaces = [vars(value) for value in values if type(value) is ModuleType]
    return [*values, *(space[name] for space in spaces for name in names & space.keys())]
