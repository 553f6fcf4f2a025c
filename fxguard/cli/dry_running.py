"""The command `dry-run`: settle its flags, show its progress, and give its outputs and its exit status."""

from __future__ import annotations

import collections
import os
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ..errors import UsageError
from ..report import dry_run_formats
from ..report.dry_run import DryRunReport
from ..script.account import Account
from ..script.dry_run import DEFAULT_TIME_LIMIT, DryRunRequest, dry_run
from ..script.orders import Budgets
from . import arguments, console
from .targets import Command

_SAMPLES_OF_SPEED = 12  # the speed is over so many looks at the script, which is a few seconds
_FOR_EVER = 1e9  # seconds


def run(words: Sequence[str], values: dict[str, Any]) -> None:
    with console.errors(values["debug"]):
        command = Command(values)
        request = _request(words, command)  # the configured outputs are the gate's, and are not written over
        _require_usable_outputs(values["outputs"], words)
        for number in (signal.SIGTERM, *([signal.SIGHUP] if sys.platform != "win32" else [])):
            if signal.getsignal(number) is signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)  # so that they clean up, as Ctrl-C does
        with console.live_line("starting the script") as show:
            report = dry_run(request, _progress(show))

        def render(format: str, colour: bool) -> str:
            return dry_run_formats.render(report, format, values["verbose"], colour)

        console.give(render, values["outputs"], values["format"])
    sys.exit(status_of(report))


def status_of(report: DryRunReport) -> int:
    if report.errors:
        return console.FAILS
    return console.SAFE if report.ok else console.UNDECIDED


def _request(words: Sequence[str], command: Command) -> DryRunRequest:
    values = command.values
    options = {**arguments.about_rules(values), "accept": list(command.config.defaults.accept)}
    if values["target"]:
        options["target"] = values["target"]
    budgets = Budgets()
    if any(options.get(key) for key in ("select", "ignore", "settings", "accept")) or values["read"]:
        from ..engine.options import validate  # only then, since it imports torch

        if amount := validate({**options, "read": values["read"]}).read_bytes:
            budgets = replace(budgets, read_bytes=amount, read_whole_bytes=amount, share_for_reading=1)
    seconds = DEFAULT_TIME_LIMIT if values["time_limit"] is None else min(values["time_limit"], _FOR_EVER)
    return DryRunRequest(words, options, seconds, values["allow_network"], values["unconfined"], budgets)


def _require_usable_outputs(outputs: Sequence[str], words: Sequence[str]) -> None:
    for path in (path for path in outputs if path != "-"):
        console.require_writable(path)
        if os.path.exists(path) and any(os.path.exists(word) and os.path.samefile(path, word) for word in words):
            raise UsageError(f"--output would write over {path}, which the script's command names")


def _progress(show: Callable[[str], None]) -> Callable[[Account, int], None]:
    looks: collections.deque[tuple[float, int]] = collections.deque(maxlen=_SAMPLES_OF_SPEED)

    def update(account: Account, attempt: int) -> None:
        if looks and account.steps < looks[-1][1]:  # another attempt has begun
            looks.clear()
        looks.append((time.monotonic(), account.steps))
        seconds, steps = looks[-1][0] - looks[0][0], looks[-1][1] - looks[0][1]
        parts = [account.progress, f"step {account.steps:,}", f"{steps / seconds:,.0f} steps/s" if seconds else ""]
        show(("", f"attempt {attempt}: ")[attempt > 1] + ", ".join(filter(None, parts)))

    return update
