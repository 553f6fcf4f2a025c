"""In the worker: try the source edits that a check offers, and keep those that hold. Nothing is written here."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from ..core.project import repository_root
from ..diagnose import findings
from ..diagnose.rounds import Diagnosis
from ..engine.engine import Engine
from ..engine.loop import Loop
from ..errors import UsageError, describe
from ..isolate import machine
from ..isolate.sandbox import isolated
from ..report import diff, fixes, words
from ..report.diff import Revision
from ..report.model import Finding
from ..report.report import Report
from ..sizes import SizeSet, union
from ..source.callers import Observed, names_around, unrun_caller
from ..source.project_files import Project
from ..verify import versions
from . import importing, serving
from .observing import observing
from .request import Edits, Request, Send
from .sources import Loaded


class _Objection(Exception):
    """Why an edit is not made."""


@dataclass
class _Original:
    """One model before any edit."""

    request: Request
    report: Report
    state: Mapping[str, Any]
    recorded: list[versions.Recorded]


@dataclass
class _Progress:
    report: Report  # of the source with the edits so far
    revisions: dict[str, Revision] = field(default_factory=dict)
    made: list[Finding] = field(default_factory=list)
    declined: dict[object, str] = field(default_factory=dict)  # the reason, by `fixes.identity`


def fix(request: Request, send: Send) -> tuple[Report, Edits]:
    """The report is of the source with the edits."""
    observed = Observed()
    with serving.built(request, send) as loaded, _isolating(loaded):
        diagnosis, report = _check(loaded)
        original = _original(request, loaded, diagnosis, report, observed if fixes.fixable(report.findings) else None)
        project = Project(repository_root(), importing.project_modules().values())
    files = {os.path.realpath(change.file) for finding in fixes.fixable(report.findings) for change in finding.changes}
    others, unheard = _models_that_import(files, request.others, observed, send)
    progress = _Progress(report)

    def adopt(tried: list[Finding]) -> str:
        if reasons := _shared_with_unrun_code(tried, progress.revisions, project, observed):
            progress.declined.update(reasons)
            return ""  # the others are still tried together
        try:
            _adopt(progress, tried, original, others, files, send)
        except _Objection as objection:
            return str(objection)
        return ""

    fixes.try_each(lambda: progress.report.findings, adopt, progress.declined)
    left = fixes.with_reasons(progress.report.findings, progress.declined)
    return replace(progress.report, findings=left), Edits.telling(progress.revisions, progress.made, left, unheard)


def _shared_with_unrun_code(
    pending: list[Finding], revisions: Mapping[str, Revision], project: Project, observed: Observed
) -> dict[object, str]:
    """Why each edit is declined whose function has a caller that no comparison reaches, by `fixes.identity`."""
    edited = {os.path.realpath(file): revision.new for file, revision in revisions.items()}
    reasons = {}
    for finding in pending:
        for change in finding.changes:
            path = os.path.realpath(change.file)
            names = names_around(edited.get(path) or project.file(path).content, change.line)
            if reason := unrun_caller(project, path, names, observed):
                reasons[fixes.identity(finding)] = reason
    return reasons


def _adopt(
    progress: _Progress, tried: list[Finding], original: _Original, others: list[_Original], files: set[str], send: Send
) -> None:
    changes = [change for finding in tried for change in finding.changes]
    if others and not files.issuperset(os.path.realpath(change.file) for change in changes):
        raise _Objection("it showed only after the other edits, so run fxguard fix again")
    try:
        revisions = diff.revise(changes, progress.revisions)
    except (UsageError, OSError) as error:
        raise _Objection(str(error)) from None
    report = _verified(original, revisions, send)
    before, after = _tally(progress.report.findings), _tally(report.findings)
    if any(after[key] > before[key] - count for key, count in _tally(tried).items()):
        raise _Objection("the finding is still there after the edit")
    if any(finding.sizes and not finding.sizes - report.undecided for finding in tried):
        raise _Objection(f"after the edit the model is undecided {words.undecided(report)}")
    for other in others:
        try:
            _verified(other, revisions, send)
        except _Objection as objection:
            raise _Objection(f"{other.request.model} shares the file, and {objection}") from None
    progress.report, progress.revisions = report, revisions
    progress.made += tried


def _verified(original: _Original, revisions: Mapping[str, Revision], send: Send) -> Report:
    """Build the model from the edited source, check it, and compare it with the original."""
    edited = {file: revision.new for file, revision in revisions.items()}
    try:
        with serving.built(original.request, send, edited) as loaded, _isolating(loaded):
            if original.state:  # a seed does not reach every generator
                loaded.model.load_state_dict(original.state)
            diagnosis, report = _check(loaded)
            objection = _newly_unsafe(original.report, report) or versions.difference(original.recorded, diagnosis)
    except (Exception, machine.OutOfMemory, machine.OwnError) as error:
        objection = f"it cannot be checked: {error if isinstance(error, UsageError) else describe(error)}"
    if objection:
        raise _Objection(f"after the edit {objection}")
    return report


@contextlib.contextmanager
def _isolating(loaded: Loaded) -> Iterator[None]:
    options: Any = loaded.options
    with isolated(), Engine(options).among_its_ranks(Loop(loaded.model, loaded.example)):
        yield


def _check(loaded: Loaded) -> tuple[Diagnosis, Report]:
    options: Any = loaded.options
    diagnosis = Engine(options).diagnose(Loop(loaded.model, loaded.example))
    if diagnosis.lost:
        raise UsageError(f"no edit can be verified after {diagnosis.lost}")
    return diagnosis, findings.build(diagnosis)


def _original(
    request: Request, loaded: Loaded, diagnosis: Diagnosis, report: Report, observed: Observed | None
) -> _Original:
    """With `observed`, the model is run for comparisons, and the calls that it makes are added to that."""
    state = loaded.model.state_dict()
    is_lazy = any(map(nn.parameter.is_lazy, state.values()))
    recorded = []
    if observed is not None:
        with observing(loaded, observed):
            recorded = list(versions.record(diagnosis))
    return _Original(request, report, {} if is_lazy else state, recorded)


def _models_that_import(
    files: set[str], requests: Sequence[Request], observed: Observed, send: Send
) -> tuple[list[_Original], list[str]]:
    """Also gives a remark on each model that cannot be asked."""
    if not files:
        return [], []
    found, unheard = [], []
    for request in requests:
        try:
            with serving.built(request, send) as loaded, _isolating(loaded):
                if files.isdisjoint(importing.project_modules().values()):
                    continue
                if request.meta:  # it has no values to compare
                    raise UsageError("it is listed with meta = true")
                found.append(_original(request, loaded, *_check(loaded), observed))
        except UsageError as error:
            unheard.append(f"The edits were not tried on {request.model}: {error}")
    return found, unheard


def _newly_unsafe(before: Report, after: Report) -> str:
    def unsafe(report: Report) -> tuple[SizeSet, SizeSet]:
        regions = report.regions
        parts = (regions.failing, regions.undecided, regions.accepted) if regions else ()
        points = union(part.points for part in parts if part)
        return report.failing | report.undecided | report.accepted, points

    (old_sizes, old_points), (new_sizes, new_points) = unsafe(before), unsafe(after)
    if new_sizes - old_sizes:
        return f"it is no longer safe at batch {new_sizes - old_sizes}"
    return "it is no longer safe at some lengths" if new_points - old_points else ""


def _tally(found: Sequence[Finding]) -> Counter[tuple[str, str]]:
    return Counter((finding.code, module) for finding in found for module in finding.modules)
