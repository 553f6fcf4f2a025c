"""A line of source code."""

from __future__ import annotations

import linecache
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_LINES_AROUND = 2
_positions: dict[int, tuple[CodeType, list[Any]]] = {}  # by id; each entry keeps its code alive


class Span(NamedTuple):
    """Where an expression lies, as `ast` and code objects count: lines from 1, and columns in UTF-8 bytes from 0."""

    line: int
    end_line: int
    column: int
    end_column: int

    @staticmethod
    def of_instruction(code: CodeType, offset: int) -> Span | None:
        """Return where the expression lies that runs at this offset, if the code object knows that."""
        if sys.version_info < (3, 11):
            return None
        if id(code) not in _positions:
            _positions[id(code)] = code, list(code.co_positions())
        position = _positions[id(code)][1][offset // 2]  # an instruction has two bytes
        return None if None in position else Span(*position)


@dataclass(frozen=True, order=True)
class Location:
    file: str
    line: int
    #: Of the call that was running there. None on Python 3.10, whose code objects have no columns.
    span: Span | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        return f"{self.short_file}:{self.line}"

    @property
    def short_file(self) -> str:
        """The path from `site-packages` or from the working directory, where the file lies under either."""
        path = Path(self.file)
        if "site-packages" in path.parts:
            return "/".join(path.parts[path.parts.index("site-packages") + 1 :])
        return path.relative_to(Path.cwd()).as_posix() if path.is_relative_to(Path.cwd()) else self.file

    def text(self, offset: int = 0) -> str:
        return linecache.getline(self.file, self.line + offset).rstrip()

    def lines_around(self) -> tuple[tuple[int, str], ...]:
        """Return this line and its neighbours, each with its number, or nothing if the file cannot be read."""
        offsets = range(max(-_LINES_AROUND, 1 - self.line), _LINES_AROUND + 1)
        lines = tuple((self.line + offset, self.text(offset)) for offset in offsets)
        return lines if any(text for _, text in lines) else ()
