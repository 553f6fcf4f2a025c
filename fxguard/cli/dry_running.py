"""The command `dry-run`: settle its flags, show its progress, and give its outputs and its exit status."""

from __future__ import annotations

import collections
import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

from ..errors import UsageError
from ..report import dry_run_formats
from ..report.dry_run import DryRunReport
from ..report.gate import Entry
from ..script.account import Account
from ..script.dry_run import DEFAULT_TIME_LIMIT, DryRunRequest, Show, investigate
from ..script.orders import Budgets
from . import arguments, console, revising
from .config import Section
from .request import Edits
from .targets import Command

_SAMPLES_OF_SPEED = 12  # the speed is over so many looks at the script, which is a few seconds
_FOR_EVER = 1e9  # seconds


def run(words: Sequence[str], values: dict[str, Any]) -> None:
    with console.errors(values["debug"]):
        request = request_for(words, values)
        if values["fix"] or values["diff"]:
            sys.exit(_fix(request, values))
        with followed() as show:
            report = investigate(request, show).report
        console.give(renderer(report, values), values["outputs"], values["format"])
    sys.exit(status_of(report))


def _fix(request: DryRunRequest, values: dict[str, Any]) -> int:
    from ..script import fix

    with followed() as show:
        edits = fix.fix(request, show)
    report = edits.report
    outcome = Edits.telling(edits.revisions, edits.made, report.findings)
    if values["diff"]:
        console.write(renderer(report, values), values["outputs"], values["format"])
        return revising.show_patch(outcome, report.verdict) or status_of(report)
    revising.write(edits.revisions)
    is_text_printed = console.printed_format(values["outputs"], values["format"]) == "text"
    click.echo(revising.summary(outcome) + "\n", err=not is_text_printed)
    console.give(renderer(report, values), values["outputs"], values["format"])
    return status_of(report)


def of_listed_scripts(command: Command) -> list[Entry]:
    """Each runs in the folder of the configuration."""
    entries, start = [], os.getcwd()
    for section in command.config.scripts:
        entry = Entry(shlex.join(section.words), is_a_script=True)
        try:
            request = _request(section.words, command, section)
            os.chdir(command.config.folder)
            with followed() as show:
                entry = dry_run_formats.entry_of(investigate(request, show).report)
        except UsageError as error:
            entry = replace(entry, error=str(error), is_bad_usage=True)
        finally:
            os.chdir(start)
        entries.append(replace(entry, listed_at=section.location))
    return entries


def request_for(words: Sequence[str], values: dict[str, Any]) -> DryRunRequest:
    """The configured outputs are the gate's, and are not written over."""
    command = Command(values)
    request = _request(words, command, command.listing_of(words))
    _require_usable_outputs(values["outputs"], words)
    return request


@contextlib.contextmanager
def followed() -> Iterator[Show]:
    """Show a dry run's progress, and have the signals that would end it clean up as Ctrl-C does."""
    for number in (signal.SIGTERM, *([signal.SIGHUP] if sys.platform != "win32" else [])):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    with console.live_line("starting the script") as show:
        yield _progress(show)


def renderer(report: DryRunReport, values: dict[str, Any]) -> Callable[[str, bool], str]:
    return lambda format, colour: dry_run_formats.render(report, format, values["verbose"], colour)


def status_of(report: DryRunReport) -> int:
    if report.errors:
        return console.FAILS
    return console.SAFE if report.ok else console.UNDECIDED


def _request(words: Sequence[str], command: Command, section: Section) -> DryRunRequest:
    values = command.values_for(section)
    options = {**arguments.about_rules(values), "accept": [*section.accept, *command.config.defaults.accept]}
    if values["target"]:
        options["target"] = values["target"]
    budgets = Budgets()
    if any(options.get(key) for key in ("select", "ignore", "settings", "accept")) or values["read"]:
        from ..engine.options import validate  # only then, since it imports torch

        if amount := validate({**options, "read": values["read"]}).read_bytes:
            budgets = replace(budgets, read_bytes=amount, read_whole_bytes=amount, share_for_reading=1)
    seconds = DEFAULT_TIME_LIMIT if values["time_limit"] is None else min(values["time_limit"], _FOR_EVER)
    allows_network, may_be_unconfined = bool(values.get("allow_network")), bool(values.get("unconfined"))
    return DryRunRequest(words, options, seconds, allows_network, may_be_unconfined, budgets, values.get("gpus"))


def _require_usable_outputs(outputs: Sequence[str], words: Sequence[str]) -> None:
    for path in (path for path in outputs if path != "-"):
        console.require_writable(path)
        if os.path.exists(path) and any(os.path.exists(word) and os.path.samefile(path, word) for word in words):
            raise UsageError(f"--output would write over {path}, which the script's command names")


def _progress(show: Callable[[str], None]) -> Show:
    looks: collections.deque[tuple[float, int]] = collections.deque(maxlen=_SAMPLES_OF_SPEED)

    def update(account: Account, attempt: int) -> None:
        if looks and account.steps < looks[-1][1]:  # another attempt has begun
            looks.clear()
        looks.append((time.monotonic(), account.steps))
        seconds, steps = looks[-1][0] - looks[0][0], looks[-1][1] - looks[0][1]
        parts = [account.progress, f"step {account.steps:,}", f"{steps / seconds:,.0f} steps/s" if seconds else ""]
        show(("", f"attempt {attempt}: ")[attempt > 1] + ", ".join(filter(None, parts)))

    return update
