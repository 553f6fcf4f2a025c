"""Questions about the findings that come with source edits, for `fix` and for `dry-run --fix`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from .model import Finding


def fixable(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.changes and not finding.accepted]


def identity(finding: Finding) -> object:
    """It outlasts other edits, which may move the line."""
    return finding.code, finding.module, tuple((change.file, change.old, change.new) for change in finding.changes)


def try_each(
    findings: Callable[[], Iterable[Finding]], adopt: Callable[[list[Finding]], str], declined: dict[object, str]
) -> None:
    """Try all edits together, and one by one if that fails, until none is left.

    `findings` gives those of the source with the edits so far. `adopt` makes the edits of some, or returns why not.
    `declined` gets the reasons, by `identity`.
    """
    is_one_by_one = False
    while pending := [finding for finding in fixable(findings()) if identity(finding) not in declined]:
        tried = pending[:1] if is_one_by_one else pending
        if objection := adopt(tried):
            if len(tried) == 1:
                declined[identity(tried[0])] = objection
            is_one_by_one = True


def with_reasons(findings: Iterable[Finding], declined: Mapping[object, str]) -> tuple[Finding, ...]:
    """Return the findings, each with the reason in place of its edit if that was declined."""
    return tuple(
        replace(finding, changes=(), not_edited=reason) if (reason := declined.get(identity(finding))) else finding
        for finding in findings
    )
