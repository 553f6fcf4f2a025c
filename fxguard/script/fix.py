"""Try the source edits that a dry run offers in further dry runs, and keep those that hold. Nothing is written here."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..core.location import Location
from ..core.project import repository_root
from ..errors import UsageError
from ..report import diff, fixes
from ..report.diff import Revision
from ..report.dry_run import DryRunReport
from ..report.model import Finding
from .dry_run import DryRunRequest, Show, Verdict, investigate

_KINDS_OF_SQUEEZE = 2  # the usual tensor, and the one that has shown the fault


@dataclass
class ScriptEdits:
    report: DryRunReport  # of the source with the edits
    revisions: dict[str, Revision] = field(default_factory=dict)
    made: list[Finding] = field(default_factory=list)
    declined: dict[object, str] = field(default_factory=dict)  # the reason, by `fixes.identity`


def fix(request: DryRunRequest, show: Show) -> ScriptEdits:
    """Each dry run has the whole time limit."""
    edits = ScriptEdits(investigate(request, show).report)
    fixes.try_each(lambda: edits.report.findings, lambda tried: _adopt(edits, tried, request, show), edits.declined)
    findings = fixes.with_reasons(edits.report.findings, edits.declined)
    return replace(edits, report=replace(edits.report, findings=findings))


def _adopt(edits: ScriptEdits, tried: list[Finding], request: DryRunRequest, show: Show) -> str:
    """Add the edits of these findings, or return why not."""
    try:
        revisions = diff.revise([change for finding in tried for change in finding.changes], edits.revisions)
        edited = {file: revision.new for file, revision in revisions.items()}
        lines = frozenset(_lines_that_differ(edits.revisions, revisions))
        verdict = investigate(replace(request, edited=edited, edited_lines=lines), show)
    except (UsageError, OSError) as error:
        return str(error)
    if objection := _comparison(edits.report, verdict.report, tried) or _other_use(verdict, edited, lines):
        return objection
    edits.report, edits.revisions = verdict.report, revisions
    edits.made += tried
    return ""


def _lines_that_differ(earlier: Mapping[str, Revision], revisions: Mapping[str, Revision]) -> Iterator[Location]:
    for file, revision in revisions.items():
        before = earlier[file].new if file in earlier else revision.old
        yield from (Location(file, line) for line in diff.changed_lines(before, revision.new))


def _comparison(before: DryRunReport, after: DryRunReport, tried: Sequence[Finding]) -> str:
    """Return why the second dry run does not show that the edits work, or nothing."""
    old, new, gone = _tally(before.findings), _tally(after.findings), _tally(tried)
    if any(new[key] > old[key] - count for key, count in gone.items()):
        return "the finding is still there after the edit"
    reached = before.steps if before.finished else max(finding.step or 0 for finding in before.findings)
    for finding in after.errors:
        key = finding.code, finding.module
        if new[key] > old[key] and (before.finished or (finding.step or 0) <= reached):
            return f"after the edit the script fails at {finding.location} ({finding.error or finding.message})"
    last = max(finding.step or 0 for finding in tried)
    if not after.finished and (before.finished or after.steps <= last + 1):
        return f"the dry run with the edit does not get far enough to show that it works ({after.verdict})"
    return ""


def _tally(findings: Sequence[Finding]) -> Counter[tuple[str, str]]:
    return Counter((finding.code, finding.module) for finding in findings)


def _other_use(verdict: Verdict, edited: Mapping[str, bytes], lines: frozenset[Location]) -> str:
    """Return why an edited line may also serve something that the edit does not suit, or nothing."""
    from ..source.callers import Observed, names_around, unrun_caller  # only now, since that imports torch
    from ..source.project_files import Project

    observed, project = Observed(), Project(repository_root(), edited)
    for account in verdict.accounts:
        for (line, _), kinds in account.squeezed.items():
            if len(kinds) > _KINDS_OF_SQUEEZE:
                return f"{line} is also given tensors of another form, for which the edit would change the result"
        observed.add(account.observed or Observed())
    for file, content in edited.items():
        project.file(os.path.realpath(file)).content = content
    for line in sorted(lines):
        if reason := unrun_caller(project, line.file, names_around(edited[line.file], line.line), observed):
            return reason
    return ""
