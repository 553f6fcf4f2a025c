"""Put the findings of one cause together, for the formats that people read."""

from __future__ import annotations

from typing import NamedTuple

from . import words
from .model import Finding, Results

_MOST_LISTED = 6
_UNEXPLAINED = "failure"  # the rule whose findings have only their error to tell them apart


class Group(NamedTuple):
    """`first` is shown in full."""

    first: Finding
    headline: str
    others: list[str]  # a line for each


def of(report: Results, verbose: bool = False) -> list[Group]:
    """With `verbose`, every finding stands alone."""
    if verbose:
        return [Group(finding, words.headline(finding, report), []) for finding in report.findings]
    causes: dict[object, list[Finding]] = {}
    for finding in report.findings:
        causes.setdefault(_cause(finding, report), []).append(finding)
    return [_group(same, report) for same in causes.values()]


def _cause(finding: Finding, report: Results) -> object:
    """Return what findings must share to be told as one: what goes wrong, when, and what has come of it."""
    error = finding.error if finding.rule == _UNEXPLAINED else ""
    outcome = finding.severity, finding.fixed, bool(finding.repair), finding.not_repaired, bool(finding.accepted)
    return finding.code, words.headline(finding, report), error, finding.when, finding.occasion, outcome


def _group(same: list[Finding], report: Results) -> Group:
    first, *others = sorted(same, key=lambda finding: not finding.error)  # the place that raises leads
    headline = words.headline(first, report)
    if not others:
        return Group(first, headline, [])
    listed = [_other_place(finding, first, report) for finding in others[:_MOST_LISTED]]
    if len(others) > _MOST_LISTED:
        listed.append(f"and {len(others) - _MOST_LISTED} more, which verbose output lists")
    return Group(first, f"{headline}, in {len(same)} places", listed)


def _other_place(finding: Finding, first: Finding, report: Results) -> str:
    """A line that needs an edit of its own is given with that."""
    place = f"{finding.location}  {words.modules(finding, report)}".rstrip()
    needs_an_edit = not finding.accepted and (finding.changes or not (finding.repair or finding.fixed))
    has_its_own = finding.suggestion not in ("", first.suggestion)
    return f"{place}: {finding.suggestion}" if needs_an_edit and has_its_own else place
