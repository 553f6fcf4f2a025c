"""Keep what the user's code does inside one of fxguard's runs from reaching anything outside it.

`confined` puts the calling thread in a room. There its writes go to scratch space, its logs and trackers get nothing,
and what cannot be diverted is refused. This works by stand-ins for Python's and the libraries' functions, which pass
the calls of every other thread through. It is a guard against accidents, and no sandbox for hostile code.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from . import audit, files, libraries, logs, open_files, plots, process, stand_ins, threads, trackers
from .blame import refuse_if_caused_here
from .room import Refused, Room, current, inside, refuse, suspended
from .stand_ins import stand_in_for

__all__ = [
    "Refused", "Room", "confined", "current", "inside", "refuse", "refuse_if_caused_here", "stand_in_for", "suspended",
]  # fmt: skip

#: What keeps the user's code from reaching the world. A whole script runs with these alone.
OUTWARD = {**files.REPLACEMENTS, **libraries.REPLACEMENTS, **plots.REPLACEMENTS, **trackers.REPLACEMENTS}
#: What keeps it from changing the process in which it is checked.
_INWARD = {**logs.REPLACEMENTS, **process.REPLACEMENTS, **threads.REPLACEMENTS}
_ALL = {**OUTWARD, **_INWARD}


@contextlib.contextmanager
def confined(is_strict: bool = False) -> Iterator[Room]:
    """Confine this thread. The room shows the files of the one around it, and forgets its own at the end.

    A strict room also refuses child processes, databases and the network. Raises Refused if anything was refused
    inside, even if the user's code has caught that.
    """
    outer = current()
    room = Room(outer, is_strict)
    try:
        if outer is None or outer.holds_a_script:
            audit.listen()
            room.cleanup.enter_context(stand_ins.in_place(_INWARD if outer else _ALL))
            with suspended():
                open_files.divert_all()
        with inside(room):
            yield room
    finally:
        room.leave()
    if room.refusal:
        raise Refused(room.refusal)
