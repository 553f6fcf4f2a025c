"""Start the real job in this very process, so that its exit status, its signals and its streams are its own."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ...confine import lineage
from ...confine.after_import import when_imported
from . import parcel
from .parcel import ModelRepairs

STARTUP = Path(__file__).parent.parent / "startup"


def with_startup(path: str | None) -> str:
    """Return a PYTHONPATH by which each Python that the command starts imports our `sitecustomize`."""
    return os.pathsep.join(filter(None, (str(STARTUP), path)))


def become(command: Sequence[str], repairs: Sequence[ModelRepairs], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with the command. With no repairs, its environment is left as it is."""
    if repairs:
        path = with_startup(environment.get("PYTHONPATH"))
        environment = {**environment, parcel.VARIABLE: parcel.pack(repairs), "PYTHONPATH": path}
    lineage.adopt_orphans(False)
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program inherits that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(command[0], list(command), environment)


def begin() -> None:
    """Run in each of the job's Python processes, before its first line."""
    repairs = parcel.unpack(os.environ[parcel.VARIABLE])

    def watch() -> None:
        from .watch import ModelWatch

        ModelWatch(repairs).start()

    when_imported({"torch": watch})
