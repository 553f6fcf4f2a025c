"""The report, with its formats."""

from __future__ import annotations

import html as html_text
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..batches import positive
from ..core.files import write_text
from ..errors import UsageError
from ..grid import BATCH_AXIS
from . import diff, html, markdown, sarif, storage, text
from .model import Results
from .suffixes import SUFFIXES

_RENDERERS: dict[str, Callable[[Results, bool], str]] = {
    "text": lambda report, verbose: text.render(report, verbose=verbose) + "\n",
    "markdown": markdown.render,
    "json": lambda report, _: storage.dumps(report),
    "sarif": lambda report, _: sarif.render(report),
    "html": html.render,
}
_FRAME_HEIGHT, _FINDING_HEIGHT, _TALLEST_FRAME = 420, 230, 900  # pixels, in a notebook


@dataclass(frozen=True, repr=False)
class Report(Results):
    """What `check` or `transform` found. docs/api.md describes each field."""

    def verdict(self, /, batch: int | None = None, **lengths: int) -> str:
        """What is known of one point: "works", "fails", "repaired" or "undecided".

        An axis that is left out is at the example's value. A point that was not checked is undecided.
        """
        regions = self.regions
        names = regions.checked.grid.names if regions else (BATCH_AXIS,)
        for name in lengths:
            if name not in names:
                raise UsageError(f"this report has no axis {name!r}: pass any of {', '.join(names)}")
        if batch is None and not self.example_size:
            raise UsageError("this report does not hold the example's batch size: pass batch")
        given = {BATCH_AXIS: self.example_size if batch is None else batch, **lengths}
        point = {name: positive(size, name) for name, size in given.items()}
        known: Any = regions if lengths else self
        where: Any = point if lengths else point[BATCH_AXIS]
        if where in known.remaining or where in (known.accepted or ()):
            return "fails"
        if where in known.undecided or where not in known.checked:
            return "undecided"
        if where in known.failing:
            return "repaired" if self.parity_holds else "fails"
        return "works"

    def with_asides(self, notes: Sequence[str]) -> Report:
        """Return the report with more notes, which the short text leaves out."""
        return replace(self, notes=(*self.notes, *notes), asides=(*self.asides, *notes))

    def render(self, format: str = "text", *, verbose: bool = False) -> str:
        """The report as "text", "markdown", "json", "sarif" or "html".

        With `verbose`, each finding stands alone with its node, and the counts of sizes and all of parity are shown.
        """
        if format not in _RENDERERS:
            raise UsageError(f"unknown format {format!r}: pass one of {', '.join(_RENDERERS)}")
        return _RENDERERS[format](self, verbose)

    def diff(self) -> str:
        """The edits of `fxguard fix` as a patch, or nothing. Only that command verifies them."""
        changes = [change for finding in self.findings if not finding.accepted for change in finding.changes]
        return diff.unified(diff.revise(changes))

    def save(self, path: str | os.PathLike[str], format: str | None = None) -> None:
        """Write the report atomically, by default in the format that the file's suffix names."""
        format = format or SUFFIXES.get(Path(path).suffix.lower())
        if format is None:
            raise UsageError(
                f"cannot tell a format from {str(path)!r}: pass format, or end it in {', '.join(SUFFIXES)}"
            )
        write_text(path, self.render(format))

    def to_json(self) -> str:
        return storage.dumps(self)

    @classmethod
    def from_json(cls, document: str | bytes) -> Report:
        return storage.loads(cls, document)

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        """In a frame, so that the page's styles and the notebook's leave each other alone."""
        height = min(_FRAME_HEIGHT + _FINDING_HEIGHT * len(self.findings), _TALLEST_FRAME)
        page = html_text.escape(html.render(self))
        style = f"width:100%;height:{height}px;border:0"
        return f'<iframe sandbox srcdoc="{page}" style="{style}" title="fxguard report"></iframe>'
