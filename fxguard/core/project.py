"""Where the user's project lies: its root, and its `[tool.fxguard]`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

import tomli

from ..errors import UsageError

PYPROJECT = "pyproject.toml"


class Settings(NamedTuple):
    file: Path
    table: dict[str, Any]


def repository_root() -> Path:
    """The folder around the working directory that holds `.git`, or else a pyproject.toml, or else that one itself."""
    holders = (folder for marker in (".git", PYPROJECT) for folder in _upward() if (folder / marker).exists())
    return next(holders, Path.cwd())


def find_settings() -> Settings | None:
    """The nearest `[tool.fxguard]`, in the working directory or above it."""
    for file in (folder / PYPROJECT for folder in _upward()):
        # Another tool's file is not ours to find fault with.
        if file.is_file() and b"fxguard" in file.read_bytes().replace(b"\0", b"") and (found := read_settings(file)):
            return found
    return None


def read_settings(file: Path) -> Settings | None:
    """None if the file has no `[tool.fxguard]`."""
    try:
        document = tomli.loads(file.read_text("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise UsageError(f"{file} is not in UTF-8, as TOML must be: save it in that encoding") from error
    except tomli.TOMLDecodeError as error:
        line = error.doc.split("\n")[error.lineno - 1]
        raise UsageError(f"{file} is not valid TOML: {error}: {line!r}") from error  # this shows a no-break space
    tools = document.get("tool")
    table = tools.get("fxguard") if isinstance(tools, dict) else None
    if table is not None and not isinstance(table, dict):
        raise UsageError(f"{file}: tool.fxguard must be one table, under the heading [tool.fxguard]")
    return None if table is None else Settings(file.absolute(), table)


def _upward() -> list[Path]:
    return [Path.cwd(), *Path.cwd().parents]
