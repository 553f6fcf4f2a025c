"""Put findings of one kind together, for the formats that people read."""

from __future__ import annotations

from typing import NamedTuple

from . import words
from .model import Finding, Results

_LEAST_IN_A_GROUP = 4  # fewer are as quickly read one by one
_MOST_LISTED = 6


class Group(NamedTuple):
    """`first` is shown in full."""

    first: Finding
    headline: str
    others: list[str]  # a line for each


def of(report: Results, verbose: bool = False) -> list[Group]:
    """With `verbose`, every finding stands alone."""
    kinds: dict[object, list[Finding]] = {}
    for finding in report.findings:
        kind = finding.code, words.headline(finding, report), finding.severity, finding.fixed, bool(finding.accepted)
        kinds.setdefault(kind, []).append(finding)
    groups = []
    for same in kinds.values():
        first, *others = same
        if verbose or len(same) < _LEAST_IN_A_GROUP:
            groups += [Group(finding, words.headline(finding, report), []) for finding in same]
            continue
        listed = [f"{finding.location}  {words.modules(finding, report)}" for finding in others[:_MOST_LISTED]]
        if len(others) > _MOST_LISTED:
            listed.append(f"and {len(others) - _MOST_LISTED} more, which verbose output lists")
        groups.append(Group(first, f"{words.headline(first, report)}, in {len(same)} places", listed))
    return groups
