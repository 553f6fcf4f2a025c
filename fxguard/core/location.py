"""A line of source code."""

from __future__ import annotations

import linecache
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Location:
    file: str
    line: int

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
