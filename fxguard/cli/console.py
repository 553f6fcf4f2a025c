"""What the commands print, and how they end."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import click

from ..core.files import atomic
from ..errors import UsageError

SAFE, FAILS, USAGE, UNDECIDED, INTERRUPTED = 0, 1, 2, 3, 130


class Abandon(Exception):
    """Raise it inside `atomic`, to leave the file unwritten."""


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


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
