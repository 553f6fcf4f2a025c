"""Start the worker, show its progress, and say at which size it hung or died."""

from __future__ import annotations

import contextlib
import json
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from ..batches import Batches, parse
from ..core.location import Location
from ..errors import UsageError
from ..report.model import Finding, Undecided
from ..report.report import Report
from ..sizes import SizeSet
from . import console
from .request import Edits, Request

# The worker imports what we import, and nothing from the working directory until it loads the user's model.
_START = "import sys; sys.path[:] = sys.argv[3:]; from fxguard.cli.worker import main; main(*sys.argv[1:3])"
_USUAL_PATIENCE, _LEAST_PATIENCE = 60, 10  # seconds, for one run
_FIRST_RUN = 5  # times as long
_FOR_EVER = 1e6  # a lock cannot wait much longer


class WorkerError(RuntimeError):
    """fxguard itself went wrong, so nothing is known about the model."""


class _HangsWhileBuilt(UsageError):
    pass


class Answer(NamedTuple):
    report: Report
    unsaved: str = ""  # why the model was not saved, if it could not be
    edits: Edits = Edits()  # for `fix`


def start_worker(scratch: str, save: str) -> subprocess.Popen[bytes]:
    """Start a new interpreter in `worker.main`, with pipes for its requests and its messages."""
    command = [sys.executable, "-c", _START, scratch, save, *sys.path]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


class Worker:
    """One process serves the requests in turn, so that torch is imported once. One that is spoilt is replaced."""

    def __init__(self, limits_building: bool = False) -> None:
        self.limits_building = limits_building  # whether a model may hang before its first run
        self._process: subprocess.Popen[bytes] | None = None
        self._scratch: tempfile.TemporaryDirectory[str] | None = None  # the worker's, which may be killed
        self._messages: queue.Queue[dict[str, Any]] = queue.Queue()

    def __enter__(self) -> Worker:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, request: Request) -> Answer:
        if self._process is not None:
            try:
                return self._serve(request)
            except _HangsWhileBuilt:
                raise
            except (UsageError, WorkerError):  # an earlier model may be to blame, as when it took a name in a registry
                self._stop()
        return self._serve(request)

    def _serve(self, request: Request) -> Answer:
        process = self._process or self._start(request.save)
        assert process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            pickle.dump(request, process.stdin)
            process.stdin.flush()
        with console.live_line(f"building {request.model}") as show:
            return self._follow(request, process, show)

    def _start(self, save: str | None) -> subprocess.Popen[bytes]:
        """`save` is the one file outside its scratch space that it may write."""
        self._scratch = tempfile.TemporaryDirectory(prefix="fxguard-", ignore_cleanup_errors=True)
        process = self._process = start_worker(self._scratch.name, save or "")
        self._messages = queue.Queue()
        threading.Thread(target=_read, args=(process, self._messages), daemon=True).start()
        return process

    def _stop(self) -> None:
        process, self._process = self._process, None
        if process is not None and process.stdin is not None:
            process.kill()
            process.wait()
            with contextlib.suppress(BrokenPipeError):
                process.stdin.close()
        if self._scratch is not None:
            self._scratch.cleanup()

    def _follow(self, request: Request, process: subprocess.Popen[bytes], show: Callable[[str], None]) -> Answer:
        watch = _Watch(request, self.limits_building)
        while True:
            try:
                message = self._messages.get(timeout=watch.patience())
            except queue.Empty:
                self._stop()
                return Answer(watch.hung(), "the model hangs")
            kind = message["kind"]
            if kind == "gone":
                ending = _ending(process)
                self._stop()
                return Answer(watch.died(ending), "the model died")
            if kind == "interrupted":
                raise KeyboardInterrupt
            if message.get("is_spoilt"):
                self._stop()
            if kind == "report":
                return Answer(Report.from_json(message["report"]), message["unsaved"], Edits.of(message["edits"]))
            if kind in ("usage", "crash"):
                raise (UsageError if kind == "usage" else WorkerError)(message["text"])
            watch.see(message)
            if kind == "progress":
                show(message["text"])


class _Watch:
    """What the worker is doing, and how long that may take."""

    def __init__(self, request: Request, limits_building: bool) -> None:
        self.request, self.limits_building = request, limits_building or bool(request.others)
        self.model = request.model  # or for `fix`, the other listed model that is being tried
        self.is_building = False
        self.built: dict[str, Any] = {}
        self.size: int | None = None  # of the run that is under way
        self.lengths = ""  # of that run, unless they are the example's
        self.slowest: float | None = None
        self.since = time.monotonic()

    def see(self, message: dict[str, Any]) -> None:
        if self.size:
            self.slowest = max(self.slowest or 0.0, time.monotonic() - self.since)
        kind, self.since = message["kind"], time.monotonic()
        if kind == "progress":
            self.size = message["size"] or self.size
            self.lengths = "".join(f" with {name} {length}" for name, length in message["lengths"])
        elif kind == "built":
            self.built = message
        else:
            self.size, self.is_building = None, kind == "building"
            self.model = message.get("model", self.model)

    def patience(self) -> float | None:
        """The first run also pays for imports; after it, a run is judged against the slowest so far."""
        timeout = self.request.timeout
        limit = max(self.request.options.get("time_limit", _USUAL_PATIENCE), _LEAST_PATIENCE)
        if self.size is None:
            is_limited = self.is_building and self.limits_building
            return min(_FIRST_RUN * (timeout or limit), _FOR_EVER) if is_limited else None
        return min(
            timeout or (_FIRST_RUN * limit if self.slowest is None else max(limit, 10 * self.slowest)), _FOR_EVER
        )

    def hung(self) -> Report:
        waited = f"no result after {self.patience():.0f} s"
        if self.size is None:
            raise _HangsWhileBuilt(f"{self.model} hangs before its first run ({waited}); --timeout gives it longer")
        return _stopped(self.request, self.built, self.size, f"The model hangs ({waited}){self.lengths}")

    def died(self, ending: str) -> Report:
        if self.size is None:
            raise (WorkerError if self.built else UsageError)(f"the interpreter died ({ending}) with {self.model}")
        return _stopped(
            self.request, self.built, self.size, f"The model kills the interpreter ({ending}){self.lengths}"
        )


def _read(worker: subprocess.Popen[bytes], messages: queue.Queue[dict[str, Any]]) -> None:
    for line in worker.stdout or ():
        with contextlib.suppress(ValueError):  # a start-up hook may have printed before the worker took the channel
            messages.put(dict(json.loads(line)))
    messages.put({"kind": "gone"})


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
