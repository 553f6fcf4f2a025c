"""What the commands print, and how they end."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import click

from ..core.files import atomic, write_text
from ..errors import UsageError
from ..report.suffixes import SUFFIXES

SAFE, FAILS, USAGE, UNDECIDED, INTERRUPTED = 0, 1, 2, 3, 130


class Abandon(Exception):
    """Raise it inside `atomic`, to leave the file unwritten."""


def has_colour(stream: TextIO | None = None) -> bool:
    """Whether to use colour on a stream, which by default is standard output."""
    return (stream or sys.stdout).isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def require_writable(path: str) -> None:
    target = Path(path)
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path!r}: there is no folder {str(target.parent)!r}")
    if not target.exists() or target.is_file():
        try:
            with contextlib.suppress(Abandon), atomic(target):
                raise Abandon
        except OSError as error:
            raise UsageError(f"cannot write {path!r}: {error.strerror}") from error


@contextlib.contextmanager
def errors(debug: bool = False) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        fail("interrupted", INTERRUPTED)
    except BrokenPipeError:
        raise
    except (UsageError, OSError) as error:
        if debug and isinstance(error, OSError):
            raise
        fail(str(error), USAGE)


def fail(message: str, status: int) -> NoReturn:
    from ..report.words import printable

    click.echo(f"fxguard: {printable(message)}", err=True)
    sys.exit(status)


def give(render: Callable[[str, bool], str], outputs: Sequence[str], format: str | None) -> None:
    """Write each output, and print the text unless standard output is to have another format.

    `render` is given a format, and whether to use colour.
    """
    write(render, outputs, format)
    printed = printed_format(outputs, format)
    show(render(printed, printed == "text" and has_colour()).rstrip("\n"), printed)


def write(render: Callable[[str, bool], str], outputs: Sequence[str], format: str | None) -> None:
    """As `give`, for the files alone."""
    for path in (path for path in outputs if path != "-"):
        write_text(path, render(format or SUFFIXES.get(Path(path).suffix.lower(), "text"), False))


def printed_format(outputs: Sequence[str], format: str | None) -> str:
    return (format if not outputs or "-" in outputs else None) or "text"


def table(rows: list[tuple[str, str, str]], headers: tuple[str, ...]) -> None:
    from tabulate import tabulate

    show(tabulate(rows, headers, maxcolwidths=[None, 20, 48], disable_numparse=True))


def show(text: str, format: str | None = None) -> None:
    """Print in whatever the console's code page can show."""
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    if not encoding.lower().startswith("utf"):
        if format in ("html", "markdown"):
            text = text.encode("ascii", "xmlcharrefreplace").decode()
        text = text.replace("…", "...")
    click.echo(text.encode(encoding, "backslashreplace").decode(encoding))


@contextlib.contextmanager
def live_line(first: str) -> Iterator[Callable[[str], None]]:
    """On a terminal, show a line that goes away at the end. Yields a function that changes its text."""
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    from ..report.words import printable

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(printable(first))
        yield lambda text: progress.update(task, description=printable(text))
