"""What threads and processes do in a room: the work that confined code hands on stays confined."""

from __future__ import annotations

import contextlib
import functools
import queue
import threading
import weakref
from multiprocessing.pool import ThreadPool
from typing import Any

from . import audit, callers
from .files import Call
from .room import Room, inside
from .stand_ins import Replacement

_PATIENCE = 10  # seconds, for a thread that a run leaves behind, such as one that saves a checkpoint
_POLLING = 0.02  # seconds


def _start_thread(room: Room, original: Call, thread: Any) -> None:
    """The user's thread keeps its room open. A library's is free once that closes, since it may serve the real job."""
    if callers.is_machinery() or thread.ident is not None:
        original(thread)
        return
    _require_real_values(room)
    run, is_users = thread.run, callers.is_called_by_user()

    def run_confined() -> None:
        try:
            with inside(room), contextlib.suppress(SystemExit):
                run()
        finally:
            del thread.run
            if is_users:
                room.release()

    if is_users:
        room.hold()
        room.threads.add(thread)
    thread.run = run_confined
    original(thread)
    if is_users:  # so that it meets no later run
        room.leaving.callback(thread.join, 3 * _POLLING if thread.daemon else _PATIENCE)


def _require_real_values(room: Room) -> None:
    """Fake tensors of one run must not be used by two threads."""
    if room.is_fake:
        from ..core import private  # only now, since a script is confined before it imports torch

        raise private.fake_limitation("it hands work to another thread")


def _take_from_queue(room: Room, original: Call, waiting: Any, block: bool = True, timeout: Any = None) -> Any:
    """A run's own writer would wait for ever for more work, and keep the room open. It ends with the run instead."""
    if not block or timeout is not None or threading.current_thread() not in room.threads:
        return original(waiting, block, timeout)
    while True:
        was_left = room.is_left
        try:
            return original(waiting, timeout=_POLLING)
        except queue.Empty:
            if was_left:
                raise SystemExit from None


def _confined_task(room: Room, function: Call) -> Call:
    _require_real_values(room)

    def task(*args: Any, **kwargs: Any) -> Any:
        with inside(room):
            return function(*args, **kwargs)

    return task


def _submit(room: Room, original: Call, executor: Any, function: Call, /, *args: Any, **kwargs: Any) -> Any:
    """The task is confined, and the pool's thread is not."""
    if callers.is_machinery():
        return original(executor, function, *args, **kwargs)
    future = original(executor, _confined_task(room, functools.partial(function, *args, **kwargs)))
    room.hold()
    future.add_done_callback(lambda _: room.release())
    return future


def _give_to_pool(room: Room, original: Call, pool: Any, func: Call, *args: Any, **kwargs: Any) -> Any:
    """The same for multiprocessing's pools, which let go of a function when they are done with it."""
    if not isinstance(pool, ThreadPool):
        return _use_process(room, original, pool, func, *args, **kwargs)
    task = _confined_task(room, func)
    room.hold()
    weakref.finalize(task, room.release)
    return original(pool, task, *args, **kwargs)


def _use_process(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
    """Python announces no process that is spawned, and no task for one that is there already."""
    if room.is_strict and not callers.is_machinery():
        room.refuse(audit.PROCESS)
    with inside(room):
        return original(*args, **kwargs)


REPLACEMENTS: dict[str, Replacement] = {
    "threading:Thread/start": _start_thread,
    "queue:Queue/get": _take_from_queue,
    "concurrent.futures.thread:ThreadPoolExecutor/submit": _submit,
    "concurrent.futures.process:ProcessPoolExecutor/submit": _use_process,
    "multiprocessing.pool:Pool/apply_async|_map_async|imap|imap_unordered": _give_to_pool,
    "multiprocessing.process:BaseProcess/start": _use_process,
}
