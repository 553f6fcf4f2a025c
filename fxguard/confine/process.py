"""What a room does with changes to the whole process: it drops them, or takes them back as it is left."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any

from . import callers, scratch
from .files import Call
from .room import Room
from .stand_ins import Replacement


def _at_exit(room: Room, original: Call, function: Call, /, *args: Any, **kwargs: Any) -> Call:
    """It would run outside any room, on the run's copy of the model."""
    return original(function, *args, **kwargs) if callers.is_python_or_machinery() else function


def _finalise(
    room: Room, original: Call, finaliser: Any, target: Any, function: Call, /, *args: Any, **kwargs: Any
) -> None:
    if callers.is_called_by_user():
        function, args, kwargs = bool, (), {}
    original(finaliser, target, function, *args, **kwargs)


def _set_handler(room: Room, original: Call, number: int, handler: Any) -> Any:
    before = original(number, handler)
    if before is not None and not callers.is_python_or_machinery():
        room.leaving.callback(original, number, before)
    return before


def _set_variable(room: Room, original: Call, variables: Any, name: Any, *value: Any) -> None:
    if not callers.is_machinery():
        room.leaving.callback(_put_back, variables, name, variables.get(name))
    original(variables, name, *value)


def _put_back(variables: Any, name: Any, value: Any) -> None:
    if value is not None:
        variables[name] = value
    else:
        with contextlib.suppress(KeyError):
            del variables[name]


def _end_process(room: Room, original: Call, status: int) -> None:
    """`os._exit` must not end the caller. A process of fxguard's own, or a loader's worker, may really end."""
    if os.getpid() != room.process or scratch.process_folder is not None or callers.is_machinery():
        original(status)
    sys.exit(status)


def _exit(room: Room, original: Call, code: Any = None) -> None:
    """The built-in `exit` would close standard input."""
    sys.exit(code)


REPLACEMENTS: dict[str, Replacement] = {
    "atexit:register": _at_exit,
    "weakref:finalize/__init__": _finalise,
    "signal:signal": _set_handler,
    "os:_Environ/__setitem__|__delitem__": _set_variable,
    "os:_exit": _end_process,
    "builtins:exit|quit": _exit,
}
