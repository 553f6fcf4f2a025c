"""Read the stack to tell who is calling: the user's code, or machinery that has to work as it always does."""

from __future__ import annotations

import signal
import sys
import traceback
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ..core.code import Owner, is_users_frame, owner_of_frame
from ..core.location import Location
from . import scratch

# Compilers, downloads, and parts of Python that keep what they make for the whole process.
_MACHINERY = (
    "torch._inductor", "torch.utils.cpp_extension", "torch.hub", "triton", "numba", "cupy", "tilelang",
    "huggingface_hub.file_download", "ctypes.util", "platform", "multiprocessing.util",
    "multiprocessing.resource_tracker", "importlib._bootstrap_external", "_frozen_importlib_external",
)  # fmt: skip
_MACHINERY_PREFIXES = tuple(f"{package}." for package in _MACHINERY)


def is_machinery(counts_imports: bool = True) -> bool:
    """Whether the call is a compiler's or the like, and not made for the user's code.

    With `counts_imports`, so is a call from a library that is being imported, since its imports outlast the room.
    A signal handler belongs to the user's real job, although it runs in this thread.
    """
    for frame in _frames():
        if is_users_frame(frame):
            break
        if f"{_home(frame)}.".startswith(_MACHINERY_PREFIXES):
            return True
        if counts_imports and frame.f_code.co_name == "<module>":
            return True
    handlers = signal_handlers()
    return any(frame.f_code in handlers for frame in _frames())


def may_really_write() -> bool:
    """In a process of fxguard's own no import outlasts the work, and the kernel would refuse a library's write.

    A whole script leaves nothing behind, so there even the writes of compilers and downloads are diverted.
    """
    if scratch.kept_by_a_script is not None:
        return False
    return is_machinery(counts_imports=scratch.process_folder is None)


def is_python_or_machinery() -> bool:
    """Whether the caller is Python's own library or torch, which set things up once for the whole process."""
    caller = next(_frames(), None)
    return caller is None or _home(caller).partition(".")[0] in (*sys.stdlib_module_names, "torch") or is_machinery()


def is_called_by_user() -> bool:
    caller = next(_frames(), None)
    return caller is not None and is_users_frame(caller)


def users_line() -> Location | None:
    """The innermost line of the user's on the stack."""
    places = ((frame, line) for frame, line in traceback.walk_stack(sys._getframe()) if is_users_frame(frame))
    return next((Location(frame.f_code.co_filename, line) for frame, line in places), None)


def signal_handlers() -> list[CodeType]:
    handlers = map(signal.getsignal, signal.valid_signals())
    functions: list[Any] = [getattr(handler, "func", handler) for handler in handlers]  # it may be a partial
    return [function.__code__ for function in functions if hasattr(function, "__code__")]


def _frames() -> Iterator[FrameType]:
    """From the caller of a stand-in outward, as far as the code that fxguard has called."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        home = _home(frame)
        if not home.startswith(f"{__package__}."):
            if owner_of_frame(frame) is Owner.FXGUARD:
                return
            yield frame
        frame = frame.f_back


def _home(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
