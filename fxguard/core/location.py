"""A line of source code."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Span(NamedTuple):
    """Where an expression lies, as `ast` and code objects count: lines from 1, and columns in UTF-8 bytes from 0."""

    line: int
    end_line: int
    column: int
    end_column: int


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
