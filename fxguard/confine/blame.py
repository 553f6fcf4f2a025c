"""Tell the errors that confinement itself causes from those of the user's code."""

from __future__ import annotations

import os
import re
import traceback

from ..errors import describe
from . import kernel
from .room import Refused, current

# Compiled libraries say it in words.
_NOT_FOUND = re.compile(
    r"no such file|does not exist|not found|(unable to|cannot|can't|failed to|could not) open", re.I
)
_DENIED = re.compile(r"permission denied|read-?only|unable to open database|bad file descriptor", re.I)


def refuse_if_caused_here(error: BaseException) -> None:
    """Raise Refused if the error may only come from the room, and so says nothing about the user's code."""
    room = current()
    if room is None:
        return
    if room.refusal:  # the user's code has caught that, and failed for want of what it wanted
        raise Refused(room.refusal) from None
    text = str(error)
    if isinstance(error, ValueError) and "read-only" in text and room.lends_arrays():
        room.refuse("writes to an array of a data set that is too large to copy for each run")
    if kernel.is_guarding() and _DENIED.search(text):
        room.refuse(f"writes to a file from compiled code or a child process, which is refused ({describe(error)})")
    if _NOT_FOUND.search(text) and not _is_from_a_stand_in(error):
        for name in map(os.path.basename, room.files.made()):
            if re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text):
                room.refuse(f"hands {name} to compiled code, which cannot see scratch space ({describe(error)})")


def _is_from_a_stand_in(error: BaseException) -> bool:
    """A stand-in raises what the real call would."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__package__") == __package__
