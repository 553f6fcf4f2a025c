"""Confine a whole process that runs a user's script, from its first line to its end."""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from . import OUTWARD, audit, audit_events, kernel, scratch, stand_ins
from .room import Room, make_usual, suspended
from .shared_overlay import SharedOverlay

#: The folder in scratch space for temporary files. Its name is short, since the path of a socket has to be.
TEMPORARY = "tmp"


def confine_process(folder: str, kept_caches: Sequence[str], is_guarded: bool) -> Room:
    """Put every thread in one room, whose files all the processes with this `folder` share."""
    temporary = os.path.join(folder, TEMPORARY)
    scratch.kept_by_a_script = [folder, *kept_caches]
    kernel.adopt_process(temporary, is_guarded)
    room = Room(None, is_strict=False)
    room.holds_a_script = True
    room.files = SharedOverlay(room.scratch, folder)
    audit.listen()
    audit_events.listen(("os.kill", "os.killpg"), functools.partial(_judge_signal, room))
    stand_ins.put_in_place_for_good(_REPLACEMENTS)
    sys.meta_path.append(_WrittenModules(room))
    make_usual(room)
    tempfile.gettempdir()  # it tries a write under a lock, which a room inside this one would need too
    return room


def _short_address(room: Room, original: Callable[[str], Any], family: str) -> Any:
    """A loader's workers hand tensors over by a socket. In scratch space its path may be too long, so it gets none."""
    if family == "AF_UNIX" and sys.platform == "linux":
        return f"\0fxguard-{os.urandom(8).hex()}"
    return original(family)


_REPLACEMENTS = {**OUTWARD, "multiprocessing.connection:arbitrary_address": _short_address}


class _WrittenModules(importlib.abc.MetaPathFinder):
    """Finds a module that the script has written, as Hugging Face's libraries do. Imports pass no stand-in."""

    def __init__(self, room: Room) -> None:
        self.files = room.files

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        with suspended():
            entries = [str(entry) for entry in (sys.path if path is None else path)]
            folders = [
                self.files.resolve(entry) for entry in entries if self.files.may_differ(os.path.join(entry, name))
            ]
            places = [self.files.own_place(folder) for folder in folders if self.files.changes_folder(folder)]
            for place in places:
                sys.path_importer_cache.pop(place, None)  # it may not have been there at the last look
            return PathFinder.find_spec(name, places) if places else None


def _judge_signal(room: Room, event: str, args: tuple[Any, ...]) -> None:
    """A script may end the last run by the number in a file. Its own processes it may signal as it likes."""
    import psutil

    target, number = abs(args[0]), args[1]
    if not number or target in (0, os.getpid()):
        return
    with suspended(), contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
        family = [psutil.Process(target), *psutil.Process(target).parents()]
        if all(os.getsid(process.pid) != os.getsid(0) for process in family):
            room.refuse("sends a signal to a process that is not its own")
