"""Start the worker, show its progress, and say at which size it hung or died."""

from __future__ import annotations

import contextlib
import json
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..batches import Batches, parse
from ..core.location import Location
from ..errors import UsageError
from ..report.model import Finding, Undecided
from ..report.report import Report
from ..report.words import printable
from ..sizes import SizeSet
from .request import Request

# The worker imports what we import, and nothing from the working directory until it loads the user's model.
_START = "import sys; sys.path[:] = sys.argv[1:]; from fxguard.cli.worker import main; main()"
_USUAL_PATIENCE, _LEAST_PATIENCE = 60, 10  # seconds, for one run


class WorkerError(RuntimeError):
    """fxguard itself went wrong, so nothing is known about the model."""


def run(request: Request, timeout: float | None) -> tuple[Report, str]:
    """The report, and why the model was not saved if it could not be."""
    worker = subprocess.Popen([sys.executable, "-c", _START, *sys.path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    messages: queue.Queue[dict[str, Any]] = queue.Queue()
    threading.Thread(target=_read, args=(worker, messages), daemon=True).start()
    try:
        assert worker.stdin is not None
        with contextlib.suppress(BrokenPipeError), worker.stdin:
            pickle.dump(request, worker.stdin)
        with _spinner(f"building {request.model}") as show:
            return _follow(request, worker, messages, timeout, show)
    finally:
        worker.kill()
        worker.wait()


def _read(worker: subprocess.Popen[bytes], messages: queue.Queue[dict[str, Any]]) -> None:
    for line in worker.stdout or ():
        with contextlib.suppress(ValueError):  # a start-up hook may have printed before the worker took the channel
            messages.put(dict(json.loads(line)))
    messages.put({"kind": "gone"})


def _follow(
    request: Request,
    worker: subprocess.Popen[bytes],
    messages: queue.Queue[dict[str, Any]],
    timeout: float | None,
    show: Callable[[str], None],
) -> tuple[Report, str]:
    built: dict[str, Any] = {}
    lengths = ""  # of the run that is under way, unless they are the example's
    size, unsaved, slowest, since = None, "", None, time.monotonic()
    while True:
        # The first run also pays for imports; after it, a run is judged against the slowest so far.
        limit = max(request.options.get("time_limit", _USUAL_PATIENCE), _LEAST_PATIENCE)
        patience = timeout or (5 * limit if slowest is None else max(limit, 10 * slowest))
        try:
            message = messages.get(timeout=min(patience, 1e6) if size else None)
        except queue.Empty:
            return _stopped(
                request, built, size, f"The model hangs (no result after {patience:.0f} s){lengths}"
            ), "the model hangs"
        if size:
            slowest = max(slowest or 0.0, time.monotonic() - since)
        kind, since = message["kind"], time.monotonic()
        if kind == "built":
            built = message
        elif kind == "progress":
            size = message["size"] or size
            lengths = "".join(f" with {name} {length}" for name, length in message["lengths"])
            show(message["text"])
        elif kind in ("finishing", "unsaved"):
            size, unsaved = None, message.get("text", "")
        elif kind == "report":
            return Report.from_json(message["report"]), unsaved
        elif kind == "interrupted":
            raise KeyboardInterrupt
        elif kind != "gone":
            raise (UsageError if kind == "usage" else WorkerError)(message["text"])
        elif size:
            return _stopped(
                request, built, size, f"The model kills the interpreter ({_ending(worker)}){lengths}"
            ), "the model died"
        else:
            raise (WorkerError if built else UsageError)(
                f"the interpreter died ({_ending(worker)}) with {request.model}"
            )


def _ending(worker: subprocess.Popen[bytes]) -> str:
    status = worker.wait()
    return f"exit status {status}" if status >= 0 else f"{signal.strsignal(-status)}, signal {-status}"


def _stopped(request: Request, built: dict[str, Any], size: Any, message: str) -> Report:
    checked, _ = parse(request.options.get("batch", 256))
    failing = Batches(checked, built["replicas"]).containing(SizeSet([size])) or SizeSet([size])
    finding = Finding("FXG001", "failure", message, "", Location(built["file"], built["line"]), failing, modules=("",))
    undecided = Undecided.of(checked - failing, "the check could not go on")
    return Report(
        built["model"], checked | failing, failing, failing, undecided, (finding,), replicas=built["replicas"]
    )


@contextlib.contextmanager
def _spinner(first: str) -> Iterator[Callable[[str], None]]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn("line"), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(printable(first))
        yield lambda text: progress.update(task, description=printable(text))
