"""A room is one stretch of confinement. Each thread is in one room, or in none."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from . import callers
from .overlay import Overlay
from .scratch import Scratch


class Refused(BaseException):
    """The user's code tried something that cannot be kept inside the room. Its own handlers let this pass."""


class _Whereabouts(threading.local):
    room: Room | None = None


_here = _Whereabouts()
_counting = threading.Lock()


class Room:
    """It lasts until its last user has released it, since a thread that was started inside may outlive the run."""

    def __init__(self, outer: Room | None, is_strict: bool) -> None:
        self.is_strict: bool = is_strict or bool(outer and outer.is_strict)
        self.holds_a_script = False  # it takes in the whole process, and is never left
        self.is_fake = False  # its values are not real, so nothing is printed or logged at all
        self.lends_arrays: Callable[[], bool] = bool  # whether the code has been given arrays that it cannot write to
        self.process = os.getpid()
        self.refusal = ""  # the first
        self.threads: set[threading.Thread] = set()  # that the user's code has started in it
        self.is_left = self.is_closed = False
        self.leaving = contextlib.ExitStack()  # what the thread that opened it undoes as it leaves
        self.cleanup = contextlib.ExitStack()  # what is done when it closes
        self.scratch: Scratch = Scratch(outer.scratch if outer else None)
        self.files: Overlay = Overlay(outer.files if outer else None, self.scratch)
        self.opened: dict[int, str] = {}  # the path of each descriptor from `os.open`, as the user's code knows it
        self.twins: dict[Any, Any] = {}  # of the files that were open before; see open_files.py
        self.loggers: set[Any] = set()  # that are put back as it is left
        self.has_own_figures = False  # see plots.py
        self._users = 1
        if outer:
            outer.hold()
            self.cleanup.callback(outer.release)
        self.cleanup.callback(self.scratch.remove)

    def leave(self) -> None:
        self.is_left = True
        try:
            with suspended():
                self.leaving.close()
        finally:
            self.release()

    def hold(self) -> None:
        with _counting:
            self._users += 1

    def release(self) -> None:
        with _counting:
            self._users -= 1
            is_last = not self._users
        if is_last:
            self.is_closed = True
            with suspended():
                self.cleanup.close()

    def refuse(self, deed: str) -> NoReturn:
        """`deed` completes the sentence "The code ..."."""
        line = callers.users_line()
        text = f"the code{f' at {line}' if line else ''} {deed}"
        self.refusal = self.refusal or text
        raise Refused(text)


def current() -> Room | None:
    room = _here.room
    return None if room is None or room.is_closed else room


def refuse(deed: str) -> NoReturn:
    """Refuse something in this thread's room."""
    if _here.room is None:
        raise Refused(f"the code {deed}")
    _here.room.refuse(deed)


class inside:
    """Put this thread in a room, or in none, for a while. It is a class since every call of a stand-in uses it."""

    def __init__(self, room: Room | None) -> None:
        self.room = room

    def __enter__(self) -> None:
        self.outer, _here.room = _here.room, self.room

    def __exit__(self, *_: object) -> None:
        _here.room = self.outer


def make_usual(room: Room) -> None:
    """Put every thread of this process in the room, also those that have yet to start."""
    _Whereabouts.room = _here.room = room


def suspended() -> inside:
    """For fxguard's own dealings with the real files."""
    return inside(None)
