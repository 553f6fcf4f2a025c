"""Turn the attempts at a script into its report."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace

from ..confine import messages
from ..contract import syntax
from ..core.location import Location
from ..report.dry_run import DryRunReport, Feed, RankSteps, Unreached
from ..report.model import Finding
from ..source import acceptances
from . import scope
from .account import Account, Lane
from .attempt import Attempt
from .batching import findings as batching
from .batching.comparison import Comparison
from .figures import Figures
from .inquiry import Inquiry
from .inside import plain_findings
from .orders import Orders
from .ranks import worlds

_LINES_OF_LOG, _LONGEST_LINE = 8, 400
_TRACEBACK = "Traceback (most recent call last):"


def furthest(attempts: Sequence[Attempt]) -> Attempt:
    return max(reversed(attempts), key=lambda each: (each.status == 0, sum(account.steps for account in each.working)))


def build(
    command: str, attempts: Sequence[Attempt], inquiry: Inquiry, miscounted: Sequence[Finding], compared: Comparison
) -> DryRunReport:
    """`miscounted` are the findings of evaluations that leave samples out, or count some twice."""
    failures, undecided, finished, orders = inquiry.findings, inquiry.undecided, inquiry.has_finished, inquiry.orders
    shown = furthest(attempts)
    accounts = worlds.as_single_processes(shown.working)
    failures = [_accepted(finding, orders) for finding in _distinct(failures)]
    has_a_repairing_guard = any(account.has_own_repairs for account in accounts)
    if has_a_repairing_guard and finished:
        failures = [replace(each, fixed=bool(each.repair and each.module)) for each in failures]
    if failures and not finished and not undecided and failures[-1].accepted:
        undecided = f"the script cannot go on past the accepted failure at {failures[-1].location}"
    silent = [*_silent(attempts, failures), *miscounted, *compared.findings]
    findings = [*(_accepted(finding, orders) for finding in silent), *failures]
    if inquiry.unusable:
        findings = [replace(each, not_repaired=inquiry.unusable) if each.repair else each for each in findings]
    findings.sort(key=lambda each: (each.is_excused, each.severity != "error", each.step or 0))
    pages = {
        code: page for each in attempts for account in each.accounts for code, page in account.explanations.items()
    }
    knows_functions = not any(account.lost_sight_of_functions for account in shown.accounts)
    ranks = [each for each in shown.ranks if each.ranks > 1]
    report = DryRunReport(
        command=command,
        finished=finished,
        undecided=undecided,
        findings=tuple(findings),
        steps_computed=sum(account.steps_computed for account in accounts),
        steps_replayed=sum(account.steps_replayed for account in accounts),
        computed=tuple(span for start, each in _with_starts(accounts) for span in _moved(each.computed.items, start)),
        feeds=tuple(_feed(lane, start) for start, account in _with_starts(accounts) for lane in account.lanes),
        never_ran=tuple(Unreached(name, place) for place, name in shown.never_ran) if knows_functions else (),
        devices=tuple(sorted({device for account in accounts for device in account.devices})),
        ranks=tuple(RankSteps(each.rank, each.steps_computed, each.steps_replayed) for each in ranks),
        guard=scope.guard_of(orders),
        notes=tuple(dict.fromkeys([*_notes(shown, finished), *inquiry.notes])),
        log=attempts[-1].log,
        log_end=_end_of(_log_of_the_end(attempts, bool(failures) and not undecided)),
        explanations=tuple((code, pages[code]) for code in dict.fromkeys(f.code for f in findings) if code in pages),
    )
    limits = [*scope.about_functions(report, knows_functions), *compared.left_out, *scope.about_gpus(shown, orders)]
    return replace(
        report,
        scope=scope.in_full(report, [*limits, *compared.compared]),
        short_scope=scope.in_short(report, limits),
        log_end="" if report.ok else report.log_end,
    )


def _distinct(failures: list[Finding]) -> list[Finding]:
    """A line may fail for each of its callers or models. The first counts, and the first whose repair is otherwise."""
    first: dict[object, Finding] = {}
    for finding in failures:
        first.setdefault((finding.place, finding.repair, finding.not_repaired), finding)
    return list(first.values())


def _silent(attempts: Sequence[Attempt], failures: list[Finding]) -> list[Finding]:
    """Return the findings that ended no attempt. A later attempt may have had their repairs, and so lack them."""
    places = {(finding.code, finding.location) for finding in failures}
    found: dict[object, Finding] = {}
    for finding in (each for attempt in attempts for account in attempt.accounts for each in account.findings):
        if (finding.code, finding.location) not in places:
            known = found.setdefault(finding.place, finding)
            found[finding.place] = replace(known, sizes=known.sizes | finding.sizes, when=_on_any_rank(known.when))
    return list(found.values())


def _on_any_rank(when: str) -> str:
    """Which rank has checked a model for all is a matter of chance."""
    return re.sub(r", on rank \d+", "", when)


def _accepted(finding: Finding, orders: Orders) -> Finding:
    """The engine has matched its own findings with the acceptances. The dry run's own are matched here."""
    if finding.code != plain_findings.CODE and finding.code not in batching.NAMES:
        return finding
    file = finding.location.file
    comments = acceptances.comments(file, syntax.text_of(file)) if syntax.read(file) else ()
    candidates = [*(each for each in comments if each.comment == finding.location), *orders.options.get("accept", ())]
    for acceptance in candidates:
        if acceptance.covers((finding.code, finding.rule), finding.module):
            return replace(finding, accepted=acceptance.account, accepted_in_source=bool(acceptance.comment))
    return finding


def _with_starts(accounts: list[Account]) -> list[tuple[int, Account]]:
    """The steps of several processes, as of a shell script's, are numbered one after the other."""
    return [(sum(earlier.steps for earlier in accounts[:index]), account) for index, account in enumerate(accounts)]


def _moved(spans: list[tuple[int, int]], start: int) -> list[tuple[int, int]]:
    return [(first + start, end + start) for first, end in spans]


def _feed(lane: Lane, start: int) -> Feed:
    spans = tuple(_moved(lane.spans.items, start))
    return Feed(
        lane.name, lane.passes, lane.steps, lane.trains, spans, lane.samples, lane.samples_read, lane.batches_not_run
    )


def _notes(shown: Attempt, finished: bool) -> list[str]:
    notes = [note for account in shown.accounts for note in account.notes]
    if messages.tells_of_a_denial(shown.log):
        notes.append("The script's output tells of something that was denied. A dry run lets no other program write.")
    if shown.remote_program and shown.working:
        notes.append(f"The script calls {shown.remote_program}, which fails in a dry run.")
    sources = {line for account in shown.working for line in account.made_up_at}
    if finished and sources and (line := Figures(sources).early_end() or _early_stopping(sources)):
        notes.append(
            f"A figure can end the training at {line}. The figures were made up, so the real run may go further."
        )
    return notes


def _early_stopping(sources: set[Location]) -> Location | None:
    """Return the line that gives a library's trainer its callback for early stopping."""
    for file in sorted({source.file for source in sources}):
        for number, line in enumerate(syntax.text_of(file).splitlines(), 1):
            if re.search(r"^[^#]*\bEarlyStopping\w*\(", line):
                return Location(file, number)
    return None


def _log_of_the_end(attempts: Sequence[Attempt], has_a_finding: bool) -> str:
    """Return the log of the last attempt that failed. Its traceback is left out where a finding takes its place."""
    log = next((each.log for each in reversed(attempts) if each.status != 0), attempts[-1].log)
    if has_a_finding and any(each.ranks for each in attempts):  # the ranks' tracebacks run into each other
        return re.split(rf"(?m)^.*(\[rank\d+\]:|{re.escape(_TRACEBACK)})", log)[0]
    return (log.rpartition(_TRACEBACK)[0] if _TRACEBACK in log else log) if has_a_finding else log


def _end_of(log: str) -> str:
    """A progress bar has written over itself, and only its last state is kept."""
    plain = messages.without_colours(log[-100_000:])
    lines = [line.rstrip()[:_LONGEST_LINE] for line in plain.splitlines() if line.strip()]
    return "\n".join(lines[-_LINES_OF_LOG:])
