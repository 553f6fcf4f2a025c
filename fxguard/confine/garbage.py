"""Keep the caller's garbage apart from that of a room, so that each finaliser runs where its object was made.

The collector may start at any moment. Inside a room, a git repository of the caller's could not end its process, and
what a logger of the caller's wrote as it closed would be lost. Outside, a run's own logger would write to real files.

Collecting everything takes a quarter of a second once torch is imported. So the caller's objects are frozen, which
costs nothing and hides them from the collector.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Iterator

from .room import Room

_FROZEN_BY_PYTHON = 1000  # at most; 3.12 freezes some hundreds of objects by itself
#: A program that does little but check would never have its own garbage collected, so every n-th room does that first.
_ROOMS_FOR_EACH_COLLECTION = 4
_rooms = itertools.count(1)


@contextlib.contextmanager
def kept_apart(room: contextlib.AbstractContextManager[Room]) -> Iterator[None]:
    """Enter the room with the caller's garbage out of reach, and collect the room's own before it is left.

    A caller's own freeze must not be undone. It makes a collection quick, so its garbage is collected instead.
    """
    may_freeze = gc.get_freeze_count() <= _FROZEN_BY_PYTHON
    if not may_freeze or next(_rooms) % _ROOMS_FOR_EACH_COLLECTION == 0:
        gc.collect()
    with contextlib.ExitStack() as stack:
        stack.enter_context(room)  # first, since it looks for open files among the objects that are not frozen
        if may_freeze:
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.callback(gc.collect)
        yield
