"""Note which of the user's functions exist, and which of them run.

Each process appends to one file, since a data set's methods may only ever run in a loader's worker. Python 3.12 and
later report each function once, at no further cost. Before that, a trace function is told of every call.
"""

from __future__ import annotations

import contextlib
import inspect
import json
import os
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import CodeType, FrameType, ModuleType
from typing import Any

from ...core.code import Owner
from . import stack

FILE = "functions"
DEFINED, RAN = "defined", "ran"
_TOOL = 4  # one of the monitoring ids that Python assigns to no kind of tool


class FunctionLog:
    def __init__(self, folder: str) -> None:
        self._file = os.open(os.path.join(folder, FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        self._write = os.write  # the real one, since the stand-ins come later
        self._trace = self._tracer()

    def start(self) -> None:
        if sys.version_info >= (3, 12):
            sys.monitoring.use_tool_id(_TOOL, "fxguard")
            sys.monitoring.register_callback(_TOOL, sys.monitoring.events.PY_START, self._hear_once)
            sys.monitoring.set_events(_TOOL, sys.monitoring.events.PY_START)
        else:
            threading.settrace(self._trace)
            sys.settrace(self._trace)
            self._rest_while_libraries_load()

    def stop(self) -> bool:
        """Returns whether every call was seen, as it is unless a debugger or the like has taken our place."""
        if sys.version_info >= (3, 12):
            sys.monitoring.set_events(_TOOL, 0)
            return True
        is_ours = sys.gettrace() is self._trace
        if is_ours:
            sys.settrace(None)
        return is_ours

    @contextlib.contextmanager
    def resting(self, rests: bool = True) -> Iterator[None]:
        """For work that is not the script's, which a trace function would only slow down."""
        before = sys.gettrace()
        is_ours = sys.version_info < (3, 12) and before in (self._trace, None)
        if is_ours:
            sys.settrace(None if rests else self._trace)
        try:
            yield
        finally:
            if is_ours and sys.gettrace() in (self._trace, None):
                sys.settrace(before)

    def _rest_while_libraries_load(self) -> None:
        execute = SourceFileLoader.exec_module

        def exec_module(loader: SourceFileLoader, module: ModuleType) -> None:
            with self.resting(not _is_users(loader.path)):
                execute(loader, module)

        SourceFileLoader.exec_module = exec_module  # type: ignore[method-assign, assignment]

    def _tracer(self) -> Any:
        """It asks for a frame's code as seldom as it can, since that is an audit event."""
        others: set[str | None] = set()  # the files that are not the user's
        met: set[tuple[str | None, int]] = set()

        def trace(frame: FrameType, event: str, argument: Any) -> None:
            file = frame.f_globals.get("__file__")
            if file in others or (file, frame.f_lineno) in met:
                return
            if file is not None and not _is_users(file):
                others.add(file)
                return
            met.add((file, frame.f_lineno))
            self._hear(frame.f_code)

        return trace

    def _hear_once(self, code: CodeType, offset: int) -> Any:
        self._hear(code)
        return vars(sys)["monitoring"].DISABLE

    def _hear(self, code: CodeType) -> None:
        if not _is_users(code.co_filename):
            return
        file = os.path.abspath(code.co_filename)
        if code.co_name == "<module>":
            entries = [(DEFINED, file, line, name) for line, name in _functions_in(code, "")]
        else:
            entries = [(RAN, file, code.co_firstlineno, "")]
        self._write(self._file, "".join(f"{json.dumps(entry)}\n" for entry in entries).encode())


def _is_users(file: str) -> bool:
    """With a quick answer for the thousands of files that torch imports."""
    is_plainly_not = file.startswith("<") or f"{os.sep}site-packages{os.sep}" in file
    return not is_plainly_not and stack.owner_of_path(file) is Owner.USER


def _functions_in(code: CodeType, prefix: str) -> Iterator[tuple[int, str]]:
    """Yield the first line and the name of each function and method that has a name."""
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and not inner.co_name.startswith(("<", "__annotate")):
            if inner.co_flags & inspect.CO_OPTIMIZED:  # the body of a class is not
                yield inner.co_firstlineno, prefix + inner.co_name
            yield from _functions_in(inner, f"{prefix}{inner.co_name}.")
