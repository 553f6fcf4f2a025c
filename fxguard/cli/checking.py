"""The commands `check` and `report`: run each model, and give one set of outputs and one exit status."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import click

from ..core.files import atomic
from ..errors import UsageError
from ..report import gate, gate_formats, text
from ..report.gate import Entry, Gate
from ..report.report import Report
from . import console
from .supervisor import Worker, WorkerError
from .targets import Command, ModelTarget

#: The first outcome that any model has gives the status.
_STATUSES = {
    gate.NOT_CHECKED: console.USAGE, gate.FAILS: console.FAILS, gate.UNDECIDED: console.UNDECIDED,
    gate.PASSES: console.SAFE,
}  # fmt: skip


def run(names: Sequence[str], values: dict[str, Any], repair: bool) -> None:
    with console.errors(values["debug"]):
        command = Command(values)
        targets = command.targets(names, repair)
        _require_usable_paths(command.values, targets)
        # An acceptance for every model may be there for one that was not named.
        excused = set(map(str, command.config.defaults.accept)) if names else set()
        if len(names) == len(targets) == 1:
            status = _run_one(targets[0], command.values, excused)
        else:
            entries = _check_several(targets, command.values, excused)
            entries += () if names else _dry_runs(command)
            _give(Gate.of(entries), command.values)
            status = status_of(*entries)
    sys.exit(status)


def status_of(*entries: Entry) -> int:
    outcomes = {entry.outcome for entry in entries}
    return next(status for outcome, status in _STATUSES.items() if outcome in outcomes)


def _run_one(target: ModelTarget, values: dict[str, Any], excused: set[str]) -> int:
    request, save = target.request, values.get("save")
    with contextlib.suppress(console.Abandon), contextlib.ExitStack() as files:
        if save:  # the worker fills a hidden file, which takes the real name only once it is whole
            request = replace(request, save=files.enter_context(atomic(save)).name)
        with Worker() as worker, internal_errors():
            report, unsaved, _ = worker.run(request)
        report = _without_mention_of(excused, report)
        _give(report, values)
        status = status_of(Entry(target.name, report))
        if save and (unsaved or not report.parity_holds):
            click.echo(f"fxguard: {save} was not written: {unsaved or 'parity is broken'}", err=True)
            status = status or console.USAGE
            raise console.Abandon
    return status


def _check_several(targets: Sequence[ModelTarget], values: dict[str, Any], excused: set[str]) -> list[Entry]:
    if values.get("save"):
        raise UsageError("--save writes one model: name just that one")
    entries = []
    with Worker(limits_building=True) as worker:
        for name, request, section in targets:
            entry = Entry(name, listed_at=section.location)
            try:
                entry = replace(entry, report=_without_mention_of(excused, worker.run(request).report))
            except UsageError as error:
                entry = replace(entry, error=str(error), is_bad_usage=True)
            except WorkerError as error:
                entry = replace(entry, error=_about_an_internal(error))
            entries.append(entry)
    return entries


def _dry_runs(command: Command) -> list[Entry]:
    if not command.config.scripts:
        return []
    from . import dry_running

    return dry_running.of_listed_scripts(command)


@contextlib.contextmanager
def internal_errors() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        console.fail(_about_an_internal(error), console.UNDECIDED)


def _about_an_internal(error: WorkerError) -> str:
    return f"internal error: {error}. Run again with --debug for the traceback"


def _without_mention_of(acceptances: set[str], report: Report) -> Report:
    return replace(report, unmatched=tuple(each for each in report.unmatched if each not in acceptances))


def _require_usable_paths(values: dict[str, Any], targets: Sequence[ModelTarget]) -> None:
    written = [*dict.fromkeys(path for path in values["outputs"] if path != "-"), *filter(None, [values.get("save")])]
    for path in written:
        console.require_writable(path)
    weights = {os.path.join(request.folder, request.weights) for _, request, _ in targets if request.weights}
    distinct = set(map(os.path.abspath, written)) - set(map(os.path.abspath, weights))
    if len(distinct) < len(written):
        raise UsageError("--output, --save and --weights must name different files")


def _give(result: Report | Gate, values: dict[str, Any]) -> None:
    verbose = values["verbose"]

    def render(format: str, colour: bool) -> str:
        if isinstance(result, Gate):
            return gate_formats.render(result, format, verbose, colour)
        return (
            text.render(result, colour, verbose) + "\n" if format == "text" else result.render(format, verbose=verbose)
        )

    console.give(render, values["outputs"], values["format"])
