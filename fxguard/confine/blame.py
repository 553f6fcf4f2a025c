"""Tell the errors that confinement itself causes from those of the user's code."""

from __future__ import annotations

import os
import re
import subprocess
import traceback
from typing import NoReturn

from ..core.code import is_users_frame
from ..core.location import Location
from ..errors import describe
from . import kernel, messages
from .room import Refused, current


def refuse_if_caused_here(error: BaseException) -> None:
    """Raise Refused if the error may only come from the room, and so says nothing about the user's code."""
    room = current()
    if room is None:
        return
    if room.refusal:  # the user's code has caught that, and failed for want of what it wanted
        raise Refused(room.refusal) from None
    text = str(error)
    if isinstance(error, ValueError) and "read-only" in text and room.lends_arrays():
        _refuse(error, "writes to an array of a data set that is too large to copy")
    is_reopened = "bad file descriptor" in text.lower()  # a forked child has its parent's files for reading alone
    is_denied = is_reopened or messages.tells_of_a_denial(text) or isinstance(error, subprocess.CalledProcessError)
    if kernel.is_guarding() and is_denied:
        _refuse(error, "fails where fxguard lets no compiled code or child process write to a file")
    if isinstance(error, TypeError) and re.search(r"\b(Sink|MutedLogger)\b", text):
        _refuse(error, "needs an answer from a logger or a tracker, which fxguard keeps out of its runs")
    if messages.tells_of_a_missing_file(text) and not _is_from_a_stand_in(error):
        for name in map(os.path.basename, room.files.made()):
            if re.search(rf"(?<![\w.]){re.escape(name)}(?!\w)", text):
                _refuse(error, f"hands {name} to compiled code, which cannot see scratch space")


def _refuse(error: BaseException, deed: str) -> NoReturn:
    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_users_frame(frame)]
    where = f" at {Location(places[-1][0].f_code.co_filename, places[-1][1])}" if places else ""
    raise Refused(f"the code{where} {deed} ({describe(error)})") from None


def _is_from_a_stand_in(error: BaseException) -> bool:
    """A stand-in raises what the real call would."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_globals.get("__package__") == __package__
