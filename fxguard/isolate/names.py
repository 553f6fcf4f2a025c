"""State that the user's code reaches by name: globals, class attributes, and the closures and defaults of methods.

No copy of the model holds its own of these, so each name is bound to a copy of its value for the length of a run.
The names of installed libraries are left alone: they hold registries and caches, not a model's state.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from multiprocessing.pool import ThreadPool
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from ..core.code import is_users_module
from ..emit.calls import nested_code

_UNBOUND = object()
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag for a class whose attributes cannot be set
_NOT_RUN = ("__init__", "__new__", "__post_init__", "__annotate_func__")  # a forward does not build its model again
#: Methods that change what they are called on.
CHANGING = re.compile(r"[a-z]\w*_|(reset|clear|init|pop|append).*|add|extend|insert|update|setdefault|remove")
_THREAD_PACKAGES = ("threading", "concurrent", "_thread")


def is_library_function(function: FunctionType) -> bool:
    return not is_users_module(function.__globals__.get("__name__"))


def is_cached_function(value: Any) -> bool:
    """Whether this is one of the user's functions under `functools.lru_cache`."""
    inner = value.__wrapped__ if type(value) is type(usage_of) else None
    return isinstance(inner, FunctionType) and not is_library_function(inner)


class NameUsage(NamedTuple):
    read: frozenset[str]  # globals
    assigned: frozenset[str]  # globals
    attributes: frozenset[str]
    assigned_attributes: frozenset[str]
    constants: frozenset[str]  # which `getattr` may be given
    imports: frozenset[str]
    stores_items: bool


@functools.lru_cache(maxsize=4096)
def usage_of(code: CodeType) -> NameUsage:
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]

    def names(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in operations and type(step.argval) is str)

    return NameUsage(
        names("LOAD_GLOBAL"),
        names("STORE_GLOBAL", "DELETE_GLOBAL"),
        names("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"),
        names("STORE_ATTR", "DELETE_ATTR"),
        names("LOAD_CONST"),
        names("IMPORT_NAME"),
        any(step.opname in ("STORE_SUBSCR", "STORE_SLICE") for step in steps),
    )


@functools.lru_cache(maxsize=4096)
def changed_globals(code: CodeType) -> frozenset[str]:
    """Return the globals that the code assigns, or names in a line that stores an item or calls a changing method."""
    changed = set(usage_of(code).assigned)
    for inner in nested_code(code):
        lines = {offset: line for start, end, line in inner.co_lines() for offset in range(start, end)}
        for _, steps in itertools.groupby(dis.get_instructions(inner), lambda step: lines.get(step.offset)):
            named: set[str] = set()
            for step in steps:
                is_call = step.opname in ("LOAD_ATTR", "LOAD_METHOD") and CHANGING.fullmatch(step.argval)
                if step.opname == "LOAD_GLOBAL":
                    named.add(step.argval)
                elif is_call or step.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR", "DELETE_SUBSCR"):
                    changed |= named
    return frozenset(changed)


class Names:
    """Collects the names that some code can reach, each with the copy that `copy(value, name)` makes of its value."""

    def __init__(self, copy: Callable[[Any, str], Any], shared: list[str]) -> None:
        """A name that has to stay as it is goes into `shared`."""
        self.copy, self.shared = copy, shared
        self.uses_threads = False
        self._called: set[str] = set()  # the method names that the code seen so far may call
        self._waiting: dict[str, list[FunctionType]] = {}  # methods that nothing calls yet, such as a `fit`
        self.cells: set[int] = set()  # the closure cells that are among the names
        self._bindings: list[tuple[Any, str, Any, str]] = []  # a dict or an object, a name in it, the copy, a label
        self._watched: list[Any] = []  # classes and functions, to which a run may add attributes
        self._seen: set[tuple[int, str]] = set()
        self._undoing: contextlib.ExitStack | None = None  # while the names are bound
        self.shares_a_global = False
        self.contested = ""  # a global that both the code and another thread change, so that no run is possible

    @contextlib.contextmanager
    def rebound(self) -> Iterator[None]:
        """Bind each name to the run's copy for a while. A name that is found meanwhile is bound at once."""
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, self, "_undoing", self._undoing)
            self._undoing = stack
            for holder in self._watched:
                stack.callback(_remove_additions, holder, set(vars(holder)))
            for holder, name, value, _ in self._bindings:
                _bind_until(stack, holder, name, value)
            yield

    def add_entries(self, table: dict[Any, Any], label: str) -> None:
        """Add the entries of a table of torch's that holds functions of the user's."""
        for key in list(table):
            self._add(table, key, False, label)

    def variables(self) -> Iterator[tuple[str, Any, Callable[[Any], None]]]:
        for holder, name, _, label in self._bindings:
            yield variable(label, holder, name)

    def notice_threads(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.uses_threads |= value.__name__.partition(".")[0] in _THREAD_PACKAGES
        else:
            self.uses_threads |= issubclass(
                value if isinstance(value, type) else type(value), (threading.Thread, Executor, ThreadPool)
            )

    def add_class(self, cls: type) -> None:
        if not self._is_new(cls, "bases"):
            return
        for base in cls.__mro__:
            if not base.__flags__ & _IMMUTABLE_TYPE and is_users_module(base.__module__) and self._is_new(base, "body"):
                self._add_attributes(base)
            elif not is_users_module(base.__module__) and self._is_new(base, "overridden"):
                self._may_call(vars(base))  # a library's class calls the methods that override its own

    def add_globals(self, function: FunctionType) -> None:
        if is_library_function(function) or not self._is_new(function, "globals"):
            return
        usage = usage_of(function.__code__)
        self._may_call(usage.attributes | usage.constants)
        self.uses_threads |= any(name.partition(".")[0] in _THREAD_PACKAGES for name in usage.imports)
        busy = _changed_by_other_threads(function.__globals__)
        for name in sorted(usage.read | usage.assigned):
            if name in busy:
                self._share_global(function, name)
                continue
            self._add(function.__globals__, name, name in usage.assigned)
            module = function.__globals__.get(name)
            if isinstance(module, ModuleType) and is_users_module(module.__name__):  # as in `config.step += 1`
                for attribute in sorted((usage.attributes | usage.assigned_attributes) & vars(module).keys()):
                    self._add(vars(module), attribute, attribute in usage.assigned_attributes)

    def _share_global(self, function: FunctionType, name: str) -> None:
        """Leave a global shared with another thread.

        What the other thread writes meanwhile would be lost with a copy.
        """
        value = _look_up(function.__globals__, name)
        is_assigned = name in usage_of(function.__code__).assigned
        if not is_assigned and (value is _UNBOUND or self.copy(value, name) is value):
            return
        if name in changed_globals(function.__code__):
            self.contested = name
        elif self._is_new(function.__globals__, f"name {name}"):
            self.shared.append(f"{name} (a global that another thread uses)")
            self.shares_a_global = True

    def add_function(self, function: FunctionType) -> None:
        """Add the names that a function uses, where the function itself must stay as it is, as a method must."""
        if not self._is_new(function, "closure"):
            return
        own = not is_library_function(function)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            value = _look_up(cell, "cell_contents")
            if isinstance(value, FunctionType):  # a decorator's
                self.add_function(value)
            elif own and name != "__class__":
                self.cells.add(id(cell))
                self._add(cell, "cell_contents", True, name)
        if own:
            self._add(function, "__defaults__", False, f"a default of {function.__qualname__}")
            self._add(function, "__kwdefaults__", False, f"a default of {function.__qualname__}")
            self._add_attributes(function)
            self.add_globals(function)

    def _may_call(self, names: Iterable[str]) -> None:
        self._called.update(names)
        for name in sorted(self._called.intersection(self._waiting)):
            for function in self._waiting.pop(name, ()):
                self.add_function(function)

    def _add_attributes(self, holder: Any) -> None:
        self._watched.append(holder)
        if self._undoing:
            self._undoing.callback(_remove_additions, holder, set(vars(holder)))
        for name, value in list(vars(holder).items()):
            function = value.fget if isinstance(value, property) else value
            function = function.__func__ if isinstance(function, (staticmethod, classmethod)) else function
            if isinstance(function, FunctionType):
                if name not in _NOT_RUN and (name in self._called or name.startswith("__")):
                    self.add_function(function)
                elif name not in _NOT_RUN:
                    self._waiting.setdefault(name, []).append(function)
            elif is_cached_function(value):
                self._add(holder, name, False)
            elif not name.startswith(("__", "_abc_")) and not hasattr(type(value), "__get__"):
                self._add(holder, name, True, f"{holder.__qualname__}.{name}")

    def _add(self, holder: Any, name: str, may_be_assigned: bool, label: str = "") -> None:
        value = _look_up(holder, name)
        copy = value if value is _UNBOUND else self.copy(value, label or name)
        if (may_be_assigned or copy is not value) and self._is_new(holder, f"name {name}"):
            self._bindings.append((holder, name, copy, label or name))
            if self._undoing:
                _bind_until(self._undoing, holder, name, copy)

    def _is_new(self, holder: Any, part: str) -> bool:
        is_new = (id(holder), part) not in self._seen
        self._seen.add((id(holder), part))
        return is_new


def _changed_by_other_threads(namespace: dict[str, Any]) -> set[str]:
    """Return the globals that the code which other threads are running may change, or a function that it names."""
    names: set[str] = set()
    for thread, innermost in sys._current_frames().items():
        frame: FrameType | None = innermost if thread != threading.get_ident() else None
        while frame is not None:
            if frame.f_globals is namespace:
                code = frame.f_code
                called = [value.__code__ for value in map(namespace.get, code.co_names) if type(value) is FunctionType]
                names.update(*map(changed_globals, [code] if code.co_name == "<module>" else [code, *called]))
            frame = frame.f_back
    return names


def variable(label: str, holder: Any, name: str) -> tuple[str, Any, Callable[[Any], None]]:
    value = _look_up(holder, name)
    return label, None if value is _UNBOUND else value, functools.partial(_bind, holder, name)


def _look_up(holder: Any, name: str) -> Any:
    if isinstance(holder, CellType):
        return _UNBOUND if holder == CellType() else holder.cell_contents
    if isinstance(holder, FunctionType):
        return getattr(holder, name, _UNBOUND)
    return (holder if isinstance(holder, dict) else vars(holder)).get(name, _UNBOUND)


def _bind_until(stack: contextlib.ExitStack, holder: Any, name: str, value: Any) -> None:
    stack.callback(_bind, holder, name, _look_up(holder, name))
    _bind(holder, name, value)


def _bind(holder: Any, name: str, value: Any) -> None:
    if _look_up(holder, name) is value:
        return
    if isinstance(holder, dict):
        if value is _UNBOUND:
            del holder[name]
        else:
            holder[name] = value
    elif value is _UNBOUND:
        delattr(holder, name)
    else:
        setattr(holder, name, value)


def _remove_additions(holder: Any, before: set[str]) -> None:
    for name in vars(holder).keys() - before:
        if not name.startswith("__"):  # Python caches some of its own there
            delattr(holder, name)
