"""The command `run`: make a dry run, and then become the real job. Standard output is the job's alone."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import click

from ..errors import UsageError
from ..report import text
from ..report.dry_run import DryRunReport
from ..report.model import Finding
from ..script import command, orders
from ..script.dry_run import Verdict, investigate
from ..script.real import start
from . import console, dry_running


def run(words: Sequence[str], values: dict[str, Any]) -> None:
    environment = dict(os.environ)  # as the job would have got it, before any library has added to it
    with console.errors(values["debug"]):
        argv = command.resolve(words)
        if orders.VARIABLE in environment:  # this is a line of a job script, of which a dry run is being made
            start.become(argv, (), environment)
        if console.printed_format(values["outputs"], values["format"]) != "text" or "-" in values["outputs"]:
            raise UsageError("standard output is the job's own: name a file for the report with --output")
        request = replace(dry_running.request_for(words, values), is_for_a_real_run=True)
        with dry_running.followed() as show:
            verdict = investigate(request, show)
        report, render = verdict.report, dry_running.renderer(verdict.report, values)
        console.write(render, values["outputs"], values["format"])
        if report.findings or not report.ok or values["verbose"]:
            click.echo(render("text", console.has_colour(sys.stderr)), err=True)
        if unrepaired := [error for error in report.errors if not error.repair or error.not_repaired]:
            console.fail(_refusal(unrepaired), console.FAILS)
        click.echo(_announcement(verdict), err=True)
        start.become(argv, verdict.repairs, environment)


def _refusal(unrepaired: list[Finding]) -> str:
    first = unrepaired[0]
    advice = "; fxguard dry-run --fix edits it" if first.changes else ""
    lack = f"cannot be repaired: {first.not_repaired}" if first.not_repaired else "has no repair"
    return f"the job is not started, since the error at {first.location} {lack}{advice}"


def _announcement(verdict: Verdict) -> str:
    summaries = dict.fromkeys(summary for each in verdict.repairs for summary in each.summaries)
    ending = ", with these repairs:" if summaries else "."
    lines = [text.wrap(f"fxguard: {_standing(verdict.report)}Starting the job{ending}")]
    return "\n".join([*lines, *(text.wrap(summary, "  ", "    ") for summary in summaries)])


def _standing(report: DryRunReport) -> str:
    if report.undecided:
        return "The dry run is undecided, so the job may yet fail. "
    if not report.finished:
        return "The dry run has not tried the rest of the job. "
    return "" if report.findings else f"{report.verdict} "
