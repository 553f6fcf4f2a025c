"""Where the user's project lies: which files are theirs, its root, and its `[tool.fxguard]`."""

from __future__ import annotations

import functools
import sysconfig
from pathlib import Path
from typing import Any, NamedTuple

import tomli

from ..errors import UsageError

PYPROJECT = "pyproject.toml"
_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})


class Settings(NamedTuple):
    file: Path
    table: dict[str, Any]


@functools.lru_cache(maxsize=4096)
def is_installed(file: str) -> bool:
    """Whether the file belongs to Python or to a library that an installer has copied."""
    path = Path(file).resolve()
    if _LIBRARY_FOLDERS.intersection(path.parts) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve()):
        return True
    return any(_is_on_record(path, folder) for folder in path.parents)  # as after `pip install --target`


def _is_on_record(path: Path, folder: Path) -> bool:
    entry = f"{path.relative_to(folder).as_posix()},".encode()
    records = folder.glob("*.dist-info/RECORD")
    return any(line.startswith(entry) for record in records for line in record.read_bytes().splitlines())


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
