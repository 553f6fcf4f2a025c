"""The command `fix`: have the worker verify edits, and write or print them."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from ..core.files import atomic
from ..core.location import Location
from ..errors import UsageError
from ..report import diff, text, words
from ..report.diff import Revision
from ..report.gate import Entry
from . import checking, console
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
        count = words.counted(len(edits.made), "finding")
        if values["diff"]:  # standard output has the patch alone
            if edits.revisions:
                console.show(diff.unified(edits.revisions).removesuffix("\n"))
            for line in (*edits.declined, f"Would fix {count}. With that: {words.verdict(report)}"):
                click.echo(text.wrap(line), err=True)
            status = console.FAILS if edits.revisions else status
        else:
            _write(edits.revisions)
            lines = [*edits.made, *edits.declined, f"Fixed {count}." if edits.made else "Nothing was edited."]
            console.show("\n".join(map(text.wrap, lines)) + f"\n\n{text.render(report, console.has_colour())}")
    sys.exit(status)


def _write(revisions: Mapping[str, Revision]) -> None:
    """The edits were verified together, so no file takes its new text until all have been prepared."""
    with contextlib.ExitStack() as files:
        for file, revision in revisions.items():
            files.enter_context(atomic(file)).write(revision.new)
        for file, revision in revisions.items():
            name = Location(file, 1).short_file
            if not os.access(file, os.W_OK):
                raise UsageError(f"{name} is read-only, so nothing was written: --diff prints the edits")
            if Path(file).read_bytes() != revision.old:
                raise UsageError(
                    f"{name} changed while its edits were verified, so nothing was written: run this again"
                )
