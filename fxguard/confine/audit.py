"""Refuse what a room cannot divert, as Python announces it by its audit events.

An audit hook sees a call however the function was reached, but cannot change it. Python has no way to remove one, so
it stays in the process, and does nothing outside a room.
"""

from __future__ import annotations

import functools
import os
from typing import Any

from . import audit_events, callers, open_files
from .files import WRITING, is_path
from .room import Room, current, suspended

_UNSAFE = "which fxguard does not allow, since it could not undo that"
PROCESS = f"starts a child process, {_UNSAFE}"
DATABASE = f"opens a database, {_UNSAFE}"
_NETWORK = f"uses the network, {_UNSAFE}"

_IN_STRICT_ROOMS = {
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.spawn", "os.posix_spawn"), PROCESS),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"), _NETWORK),
    **dict.fromkeys(("os.kill", "os.killpg"), f"sends a signal, {_UNSAFE}"),
    "os.exec": f"replaces the process, {_UNSAFE}",
    "sqlite3.connect": DATABASE,
}
#: Each with the positions of the paths that it changes. A stand-in suspends confinement, so these calls met none.
_WRITES = {
    **dict.fromkeys(("open", "os.remove", "os.rmdir", "os.mkdir", "os.truncate"), (0,)),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.setxattr", "os.removexattr"), (0,)),
    **dict.fromkeys(("os.rename", "os.link"), (0, 1)),
    "os.symlink": (1,),
}
_EVENTS = frozenset({*_IN_STRICT_ROOMS, *_WRITES})


@functools.cache
def listen() -> None:
    audit_events.listen(_EVENTS, _hear)


def _hear(event: str, args: tuple[Any, ...]) -> None:
    if room := current():
        with suspended():
            (_judge_write if event in _WRITES else _judge_contact)(room, event, args)


def _judge_write(room: Room, event: str, args: tuple[Any, ...]) -> None:
    if event == "open" and (isinstance(args[0], int) or not args[2] & WRITING):
        return
    for given in (args[position] for position in _WRITES[event]):
        path: Any = open_files.path_of(given) if isinstance(given, int) else given
        if not is_path(path) or room.scratch.is_writable(os.path.realpath(os.fsdecode(path))):
            continue
        if not callers.may_really_write():
            room.refuse(f"changes {os.fsdecode(path)} in a way that fxguard cannot divert to scratch space")


def _judge_contact(room: Room, event: str, args: tuple[Any, ...]) -> None:
    is_in_memory = event == "sqlite3.connect" and args[0] in (":memory:", "")
    only_asks = event == "os.kill" and not args[1]  # whether a process is alive
    if room.is_strict and not is_in_memory and not only_asks and not callers.is_machinery():
        room.refuse(_IN_STRICT_ROOMS[event])
