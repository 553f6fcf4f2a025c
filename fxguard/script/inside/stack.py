"""Find the user's lines on the stack of a script, and in its tracebacks."""

from __future__ import annotations

import functools
import os
import sys
import traceback
from types import CodeType, FrameType, TracebackType

from ...core.code import Owner, owner_of_file
from ...core.location import Location, Span

#: In a checkout the rules lie beside the package, where they would be taken for the user's.
_FOLDERS_OF_RULES = tuple(os.path.join(folder, "passes", "") for folder in sys.modules["fxguard"].__path__)


@functools.cache
def owner_of_path(file: str) -> Owner:
    """Code that has no file, as a dataclass's methods have none, has no line to show. `python -c` is the exception."""
    if file == "<string>" and sys.argv[:1] == ["-c"]:
        return Owner.USER
    if file.startswith("<"):
        return Owner.PYTHON
    if file.startswith(_FOLDERS_OF_RULES):
        return Owner.FXGUARD
    is_a_launcher = os.path.dirname(file) == os.path.dirname(sys.executable)  # such as `accelerate`
    return Owner.LIBRARY if is_a_launcher else owner_of_file(file)


def owner_of(code: CodeType) -> Owner:
    return owner_of_path(code.co_filename)


def is_users(frame: FrameType) -> bool:
    return owner_of(frame.f_code) is Owner.USER


def users_frames(frame: FrameType | None) -> list[FrameType]:
    """Return the user's frames from this one outward."""
    return [each for each, _ in traceback.walk_stack(frame) if is_users(each)] if frame else []


def users_lines(frame: FrameType | None) -> list[Location]:
    return [Location(_path(each.f_code.co_filename), each.f_lineno) for each in users_frames(frame)]


def users_line(frame: FrameType | None) -> Location | None:
    """Return the innermost line of the user's, with the expression that is running on it."""
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return location(frame.f_code, frame.f_lasti, frame.f_lineno) if frame else None


def is_within(frame: FrameType, call: Location | None) -> bool:
    """Whether the frame runs inside this call of the user's, and not merely inside another on its line."""
    running = (location(each.f_code, each.f_lasti, each.f_lineno) for each in users_frames(frame))
    return any(each == call and each.span == call.span for each in running)


def direct_caller(frame: FrameType | None) -> FrameType | None:
    """Return the user's frame, if nothing but Python's, torch's and our code lies between it and this one."""
    while frame is not None:
        owner = owner_of_path(frame.f_code.co_filename)
        if owner is Owner.USER or owner is Owner.LIBRARY:
            return frame if owner is Owner.USER else None
        frame = frame.f_back
    return None


def users_direct_line(frame: FrameType | None) -> Location | None:
    return users_line(direct_caller(frame))


def location(code: CodeType, offset: int, line: int) -> Location:
    return Location(_path(code.co_filename), line, Span.of_instruction(code, offset))


def traceback_entries(entry: TracebackType | None) -> list[TracebackType]:
    """Return the entries of a traceback, the outermost first."""
    entries = []
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def lines_of(error: BaseException, *owners: Owner) -> list[Location]:
    """Return the lines in the error's traceback whose code these own, the outermost first."""
    entries = [each for each in traceback_entries(error.__traceback__) if owner_of(each.tb_frame.f_code) in owners]
    return [location(each.tb_frame.f_code, each.tb_lasti, each.tb_lineno) for each in entries]


@functools.cache
def _path(file: str) -> str:
    return file if file.startswith("<") else os.path.abspath(file)
