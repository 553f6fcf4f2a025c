"""The command `fix`: have the worker verify edits, and write or print them."""

from __future__ import annotations

import sys
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..report import text, words
from ..report.gate import Entry
from . import checking, console, revising
from .supervisor import Worker
from .targets import Command


def run(model: str, values: dict[str, Any]) -> None:
    with console.errors(values["debug"]):
        command = Command(values)
        target = command.targets([model], repair=False)[0]
        if model.startswith("zoo:"):
            raise UsageError("a zoo model is part of fxguard, whose files are never edited: copy it, and fix the copy")
        if target.request.meta:
            raise UsageError("an edit cannot be verified on the meta device: take meta out of the configuration")
        others = tuple(other.request for other in command.beside(target))
        with Worker() as worker, checking.internal_errors():
            report, _, edits = worker.run(replace(target.request, fix=True, others=others))
        status = checking.status_of(Entry(model, report))
        if values["diff"]:
            status = revising.show_patch(edits, words.verdict(report)) or status
        else:
            revising.write(edits.revisions)
            console.show(f"{revising.summary(edits)}\n\n{text.render(report, console.has_colour())}")
    sys.exit(status)
