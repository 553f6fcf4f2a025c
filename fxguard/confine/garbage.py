"""Keep the caller's garbage apart from that of a room, so that each finaliser runs where its object was made.

The collector may start at any moment. Inside a room, a git repository of the caller's could not end its process, and
what a logger of the caller's wrote as it closed would be lost. Outside, a run's own logger would write to real files.

Collecting everything takes a quarter of a second once torch is imported. So the caller's objects are frozen, which
costs nothing and hides them from the collector.
"""

from __future__ import annotations

import contextlib
import gc
import time
from collections.abc import Iterator

from .room import Room

_FROZEN_BY_PYTHON = 1000  # at most; 3.12 freezes some hundreds of objects by itself
#: A program that does little but check would never have its own garbage collected, so that is done once it has spent
#: so long in rooms. Quick checks then pay a twentieth of their time for it, and large models do not pile up.
_SECONDS_FOR_EACH_COLLECTION = 5.0
_seconds_in_rooms = 0.0  # since the caller's garbage was last collected


@contextlib.contextmanager
def kept_apart(room: contextlib.AbstractContextManager[Room]) -> Iterator[None]:
    """Enter the room with the caller's garbage out of reach, and collect the room's own before it is left.

    A caller's own freeze must not be undone. It makes a collection quick, so its garbage is collected instead.
    """
    global _seconds_in_rooms
    may_freeze = gc.get_freeze_count() <= _FROZEN_BY_PYTHON
    if not may_freeze or _seconds_in_rooms >= _SECONDS_FOR_EACH_COLLECTION:
        gc.collect()
        _seconds_in_rooms = 0.0
    with contextlib.ExitStack() as stack:
        stack.callback(_count_the_time_since, time.perf_counter())
        stack.enter_context(room)  # first, since it looks for open files among the objects that are not frozen
        if may_freeze:
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(gc.collect)
        yield


def _count_the_time_since(start: float) -> None:
    global _seconds_in_rooms
    _seconds_in_rooms += time.perf_counter() - start
