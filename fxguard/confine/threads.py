"""What threads and processes do in a room: the work that confined code hands on stays confined."""

from __future__ import annotations

import os
import sys
from typing import Any

from . import audit, callers
from .files import Call
from .room import Room, inside
from .stand_ins import Replacement


def _start_thread(room: Room, original: Call, thread: Any) -> None:
    """A library's thread is left free, since it may go on to serve the user's real job."""
    if not callers.is_called_by_user():
        original(thread)
        return
    run = thread.run

    def run_confined() -> None:
        try:
            with inside(room):
                run()
        finally:
            del thread.run
            room.release()

    room.hold()
    thread.run = run_confined
    try:
        original(thread)
    except RuntimeError:  # it has been started before
        room.release()
        raise


def _submit(room: Room, original: Call, executor: Any, function: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The task is confined, and the pool's thread is not."""
    if callers.is_machinery():
        return original(executor, function, *args, **kwargs)

    def task() -> Any:
        with inside(room):
            return function(*args, **kwargs)

    future = original(executor, task)
    room.hold()
    future.add_done_callback(lambda _: room.release())
    return future


def _use_process(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
    """Python announces no process that is spawned, and no task for one that is there already."""
    if room.is_strict and not callers.is_machinery():
        room.refuse(audit.PROCESS)
    with inside(room):
        return original(*args, **kwargs)


def _exit(room: Room, original: Call, status: Any = None) -> None:
    """`os._exit` would end the caller, and `exit` would close its standard input. A loader's worker must really end."""
    if os.getpid() != room.process or callers.is_machinery():
        original(status)
    sys.exit(status)


REPLACEMENTS: dict[str, Replacement] = {
    "threading:Thread/start": _start_thread,
    "concurrent.futures.thread:ThreadPoolExecutor/submit": _submit,
    "concurrent.futures.process:ProcessPoolExecutor/submit": _use_process,
    "multiprocessing.process:BaseProcess/start": _use_process,
    "os:_exit": _exit,
    "builtins:exit|quit": _exit,
}
