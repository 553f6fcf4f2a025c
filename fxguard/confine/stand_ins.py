"""Put stand-ins in place of functions, for as long as any room is open."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

from .after_import import AfterImport
from .room import current, suspended

#: It is called with the room, the original function and the call's arguments. Confinement is suspended meanwhile.
Replacement = Callable[..., Any]

_ABSENT = object()
#: Modules and classes that keep originals under names of their own, in one version of Python or another.
_EARLY_BINDERS = ("bz2", "tarfile", "tokenize", "pathlib:_NormalAccessor", "glob:_StringGlobber")
_OFTEN_IMPORTED = ("open", "safe_open")  # these names are looked for in every module


class StandIn:
    """Calls the original, unless the calling thread is in a room. A module that is imported meanwhile may keep it."""

    def __init__(self, original: Any, replacement: Replacement) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self.replacement = original, replacement

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        room = current()
        if room is None:
            return self.original(*args, **kwargs)
        with suspended():
            return self.replacement(room, self.original, *args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        is_method = hasattr(type(self.original), "__get__") and not isinstance(self.original, MethodType)
        return MethodType(self, instance) if is_method and instance is not None else self

    def __eq__(self, other: object) -> bool:
        """So that `os.stat in os.supports_dir_fd` holds."""
        return other is self or bool(other == self.original)

    def __hash__(self) -> int:
        return hash(self.original)

    def __reduce__(self) -> str:
        return str(getattr(self.original, "__qualname__", ""))


class _Installation:
    """The stand-ins that are in place. Those of a module that is imported later are added then."""

    def __init__(self, replacements: Mapping[str, Replacement]) -> None:
        self.users = 0
        self.by_module: dict[str, dict[str, Replacement]] = {}
        for place, replacement in replacements.items():
            module, _, names = place.partition(":")
            self.by_module.setdefault(module, {})[names] = replacement
        self.by_original: dict[int, StandIn] = {}
        self.replaced: list[tuple[Any, str, Any, Any]] = []  # an owner, a name, its value before, and ours
        self.finder = AfterImport(self.by_module, self.replace_after_import)

    def begin(self) -> None:
        for module in self.by_module.keys() & sys.modules.keys():
            self.replace_in(module)
        for module, _, path in (place.partition(":") for place in _EARLY_BINDERS):
            if owner := _follow(sys.modules.get(module), path):
                self.replace_known(owner, list(vars(owner)))
        for owner in list(sys.modules.values()):
            if type(owner) is ModuleType and not vars(owner).keys().isdisjoint(_OFTEN_IMPORTED):
                self.replace_known(owner, _OFTEN_IMPORTED)
        sys.meta_path.insert(0, self.finder)

    def end(self) -> None:
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self.finder)
        for owner, name, before, ours in reversed(self.replaced):
            if vars(owner).get(name) is not ours:  # someone else has replaced it since
                continue
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

    def replace_in(self, module: str) -> None:
        for names, replacement in self.by_module[module].items():
            path, _, pattern = names.rpartition("/")
            owner = _follow(sys.modules.get(module), path)
            for name in filter(re.compile(pattern).fullmatch, list(vars(owner)) if owner else ()):
                self.replace(owner, name, replacement)

    def replace_known(self, owner: Any, names: Sequence[str]) -> None:
        """Those of these names that hold a function which has a stand-in."""
        for name in names:
            held = vars(owner).get(name)
            if stand_in := self.by_original.get(id(held.__func__ if type(held) is staticmethod else held)):
                self.put(owner, name, stand_in)

    def replace(self, owner: Any, name: str, replacement: Replacement) -> None:
        held = vars(owner).get(name)
        if isinstance(held, (StandIn, property)) or not callable(original := getattr(owner, name, None)):
            return
        stand_in = self.by_original.setdefault(id(original), StandIn(original, replacement))
        self.put(owner, name, staticmethod(stand_in) if isinstance(held, staticmethod) else stand_in)

    def put(self, owner: Any, name: str, value: Any) -> None:
        self.replaced.append((owner, name, vars(owner).get(name, _ABSENT), value))
        setattr(owner, name, value)

    def replace_after_import(self, module: str) -> None:
        with _lock:
            if self.users:
                self.replace_in(module)


_lock = threading.RLock()
_installations: dict[int, _Installation] = {}  # by the id of their replacements, the oldest first


@contextlib.contextmanager
def in_place(replacements: Mapping[str, Replacement]) -> Iterator[None]:
    """A replacement's place is "module:names" or "module:Class/names", where the names are a regular expression."""
    with _lock:
        installation = _installations.get(id(replacements)) or _Installation(replacements)
        _installations[id(replacements)] = installation
        installation.users += 1
    try:
        with _lock:
            if installation.users == 1:
                installation.begin()
        yield
    finally:
        with _lock:
            installation.users -= 1
            if not installation.users:
                del _installations[id(replacements)]
                installation.end()


def put_in_place_for_good(replacements: Mapping[str, Replacement]) -> None:
    """As `in_place`, for the rest of the process."""
    installation = _installations[id(replacements)] = _Installation(replacements)
    installation.users = 1
    installation.begin()


def replace_method(instance: Any, name: str, replacement: Replacement) -> None:
    """Give one object a stand-in for a method, until the last room is closed."""
    with _lock:
        next(reversed(_installations.values())).replace(instance, name, replacement)


def stand_in_for(value: Any) -> Any:
    """What a run should call in place of a function that the user's code holds, as after `from os import remove`.

    None if the value has no stand-in.
    """
    if type(value) is StandIn:
        return value
    if not _installations:
        return None
    if type(value) is BuiltinFunctionType and type(own := _own_method(value)) is StandIn:  # as `file.write`
        return own
    known = (installation.by_original.get(id(value)) for installation in list(_installations.values()))
    return next(filter(None, known), None)


def _own_method(method: BuiltinFunctionType) -> Any:
    return vars(method.__self__).get(method.__name__) if type(method.__self__).__dictoffset__ else None


def _follow(owner: Any, path: str) -> Any:
    """None if a part is missing. It goes by `vars`, so that it sets off no lazy import."""
    for name in filter(None, path.split(".")):
        owner = getattr(owner, "__dict__", {}).get(name)
    return owner
