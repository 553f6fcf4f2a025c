"""Run a script as if some of its files had been edited. The files themselves stay as they are."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from .process import ScriptProcess


def stand_in(process: ScriptProcess) -> None:
    """Call it once the process is confined, so that its writes go to scratch space."""
    edited = process.orders.edited
    if process.claim("the edited files"):
        for path, content in edited.items():
            Path(path).write_bytes(content)
    _import_from_scratch_space(edited)
    _run_main_from_scratch_space(edited)


def _import_from_scratch_space(edited: Mapping[str, bytes]) -> None:
    """Python reads code in its own ways, which pass the confinement by."""
    original = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        content = edited.get(os.path.realpath(loader.path))
        return original(loader, name) if content is None else compile(content, loader.path, "exec", dont_inherit=True)

    SourceFileLoader.get_code = get_code  # type: ignore[method-assign, assignment]
    io.open_code = lambda path: open(path, "rb")  # noqa: SIM115  (for runpy, by which a spawned child runs the script)


def _run_main_from_scratch_space(edited: Mapping[str, bytes]) -> None:
    """Python announces that it is about to run a script. The edited one runs then, and ends the process."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event == "cpython.run_file" and (content := edited.get(os.path.realpath(args[0]))) is not None:
            names = vars(sys.modules["__main__"])
            names.update(__file__=args[0], __cached__=None, __loader__=SourceFileLoader("__main__", args[0]))
            function = compile(content, args[0], "exec", dont_inherit=True)
            exec(function, names)
            raise SystemExit

    vars(hear)["__cantrace__"] = True  # or the script's functions would all seem not to run
    sys.addaudithook(hear)
