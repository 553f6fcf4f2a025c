"""Questions about the findings that come with source edits, for `fix` and for `dry-run --fix`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from .model import Finding


def fixable(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.changes and not finding.accepted]


def identity(finding: Finding) -> object:
    """It outlasts other edits, which may move the line."""
    return finding.code, finding.module, tuple((change.file, change.old, change.new) for change in finding.changes)


def pending(findings: Iterable[Finding], declined: Mapping[object, str]) -> list[Finding]:
    """Return the findings whose edits are still to be tried. `declined` has the reasons, by `identity`."""
    return [finding for finding in fixable(findings) if identity(finding) not in declined]


def with_reasons(findings: Iterable[Finding], declined: Mapping[object, str]) -> tuple[Finding, ...]:
    """Return the findings, each with the reason in place of its edit if that was declined."""
    return tuple(
        replace(finding, changes=(), not_edited=reason) if (reason := declined.get(identity(finding))) else finding
        for finding in findings
    )
