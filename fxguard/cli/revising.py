"""Write verified edits into the user's files, or print them as a patch."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

import click

from ..core.files import atomic
from ..core.location import Location
from ..core.wording import counted
from ..errors import UsageError
from ..report import diff, text
from ..report.diff import Revision
from . import console
from .request import Edits


def summary(edits: Edits) -> str:
    count = counted(len(edits.made), "finding")
    lines = [*edits.made, *edits.declined, f"Fixed {count}." if edits.made else "Nothing was edited."]
    return "\n".join(map(text.wrap, lines))


def show_patch(edits: Edits, verdict: str) -> int:
    """Standard output gets the patch alone. Returns the exit status for a patch, or 0 if there is none."""
    if edits.revisions:
        console.show(diff.unified(edits.revisions).removesuffix("\n"))
    for line in (*edits.declined, f"Would fix {counted(len(edits.made), 'finding')}. With that: {verdict}"):
        click.echo(text.wrap(line), err=True)
    return console.FAILS if edits.revisions else console.SAFE


def write(revisions: Mapping[str, Revision]) -> None:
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
