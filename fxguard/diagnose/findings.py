"""Turn a diagnosis into a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from ..contract.cover import Failure
from ..contract.faults import Evidence, UnknownFailure
from ..contract.points import Points, union_of
from ..contract.records import Case
from ..core.location import Location
from ..grid import BATCH_AXIS, spell
from ..isolate.machine import RESTART, DeviceLost
from ..record.program import Program
from ..repair import OUTSIDE, Site
from ..report.model import Finding, Parity, Undecided
from ..report.report import Report
from ..sizes import SizeSet, union
from . import editing, regions, scope, verdicts
from .accepting import Bypass
from .claims import Claim
from .job import Job
from .nodes import Nodes
from .rounds import Diagnosis, can_be_delivered
from .space import Space

_EVIDENCE = (Evidence.REPRODUCED, Evidence.INFERRED, Evidence.PREDICTED)  # a finding has the first that its faults have
_NOT_IN_THE_MODEL = "this code is outside the model, so it has to be edited"


def build(diagnosis: Diagnosis, patched: nn.Module | None = None, parity: Sequence[Parity] = ()) -> Report:
    """Return the report. `patched` is the job's model as emitted, or None for `check`, which delivers no repair."""
    findings = _findings(diagnosis, patched)
    settled = verdicts.of_batch_sizes(diagnosis, transformed=patched is not None)
    undecided = Undecided.of(settled.undecided.sizes, settled.reason)
    shown = scope.grounds(diagnosis, -1 if patched is not None else 0, undecided)
    space = diagnosis.job.space
    in_grid = regions.of(diagnosis, space, patched is not None, shown.inferred) if space else None
    return replace(
        _blank_report(diagnosis, transformed=patched is not None),
        failing=settled.failing.sizes,
        remaining=settled.remaining.sizes,
        undecided=Undecided.of(undecided - settled.remaining.sizes, undecided.reason),
        findings=tuple(findings),
        parity=tuple(parity),
        ran=union(round_.ran for round_ in diagnosis.rounds),
        inferred=shown.inferred,
        scope=scope.describe(diagnosis, shown, in_grid),
        short_scope=scope.in_short(diagnosis, in_grid),
        regions=in_grid,
        modes=tuple(_mode(swept.training) for swept in diagnosis.rounds[0].sweeps),
        accepted=settled.accepted.sizes,
        matched=tuple(map(str, diagnosis.acceptances)),
        unmatched=_unmatched(diagnosis),
        explanations=tuple({claim.rule.code: claim.rule.explanation() for claim in diagnosis.claims}.items()),
    )


def _unmatched(diagnosis: Diagnosis) -> tuple[str, ...]:
    """Return, in words, the acceptances that were meant for this model and accept nothing."""
    job = diagnosis.job
    if job.accepting is None:
        return ()
    traces = [cover.trace for swept in diagnosis.rounds[-1].sweeps for cover in swept.covers]
    used = {call.location for trace in traces for call in trace.calls}
    used |= {job.places.of(claim.fault).location for claim in diagnosis.claims}
    return tuple(map(str, job.accepting.unmatched(diagnosis.acceptances, used)))


def _blank_report(diagnosis: Diagnosis, transformed: bool) -> Report:
    job = diagnosis.job
    return Report(
        model=job.name,
        checked=job.batches.requested,
        failing=SizeSet(),
        remaining=SizeSet(),
        transformed=transformed,
        modes=tuple(map(_mode, job.modes)),
        replicas=job.replicas,
        example_size=job.example.size,
        samples_read=job.data.read if job.data else 0,
        samples=job.data.total if job.data else None,
        device=str(job.placement.device),
        target=job.target,
        notes=(*diagnosis.notes, *(f"The check is incomplete: {error}." for error in diagnosis.errors)),
    )


def after_lost_device(diagnosis: Diagnosis, lost: DeviceLost, transformed: bool) -> Report:
    """Return the report of work that a spoilt CUDA context has ended.

    What was found up to then still fails. Nothing else is decided, and no repair could be verified.
    """
    job = diagnosis.job
    findings = _findings(diagnosis, None) if diagnosis.rounds else []
    failing = diagnosis.rounds[0].failing if diagnosis.rounds else SizeSet()
    if lost.by_original and lost.size and (sizes := job.batches.containing(SizeSet([lost.size]))):
        findings.insert(0, _spoilt_context(job, lost, sizes))
        failing |= SizeSet() if lost.lengths else sizes
    when = f"at {spell(lost.size, lost.lengths)}" if lost.size else "while a kernel was probed alone"
    note = f"The work ended {when}, with {lost}. {RESTART}"
    if transformed:
        note += " No repair could be verified, so none was made."
    report = _blank_report(diagnosis, transformed)
    reason = f"the CUDA context was lost {when}; restart the process"
    in_grid = regions.after_lost_device(diagnosis, job.space, findings, reason) if job.space else None
    undecided = Undecided.of(job.batches.requested - failing, reason)
    shown = scope.Grounds(failing, SizeSet(), SizeSet(), undecided)
    if diagnosis.rounds:
        shown = scope.grounds(diagnosis, 0, undecided)
    return replace(
        report,
        failing=failing,
        remaining=failing,
        undecided=undecided,
        findings=tuple(findings),
        notes=(*report.notes, note),
        scope=scope.describe(diagnosis, shown, in_grid),
        regions=in_grid,
    )


def _spoilt_context(job: Job, lost: DeviceLost, sizes: SizeSet) -> Finding:
    module = job.path_of(lost.module)
    finding = Finding(
        code=UnknownFailure.code,
        rule=UnknownFailure.name,
        message="A kernel spoils the CUDA context",
        module=module,
        location=lost.location or job.program(lost.training).location(),
        sizes=sizes,
        modes=(_mode(lost.training),),
        modules=(module,),
        module_type=type(job.program(lost.training).module(lost.module)).__name__,
        error=str(lost),
        suggestion="CUDA reports this late, so the cause may be on an earlier line: "
        'check again with CUDA_LAUNCH_BLOCKING=1, or with device="cpu"',
    )
    if job.space is None:
        return finding
    lengths = {name: [length] for name, length in lost.lengths or job.space.grid.example_lengths.items()}
    return regions.placed(finding, Points(job.space.grid, job.space.grid.box(lengths)).with_sizes(sizes), job.space)


def _mode(training: bool) -> str:
    return "train" if training else "eval"


class _Identity(NamedTuple):
    """What makes two claims the same fault, in any mode or round."""

    code: str
    site: Site
    location: Location
    is_warning: bool

    @staticmethod
    def of(claim: Claim) -> _Identity:
        return _Identity(claim.rule.code, claim.fault.site, claim.fault.location, claim.fault.warning)


def _findings(diagnosis: Diagnosis, patched: nn.Module | None) -> list[Finding]:
    """Return one finding for each cause, from the claims of all modes and rounds. Errors come first."""
    by_site: dict[_Identity, list[Claim]] = {}
    for claim in diagnosis.claims:
        by_site.setdefault(_Identity.of(claim), []).append(claim)
    still_there = set(map(_Identity.of, diagnosis.rounds[-1].claims))
    groups: dict[Any, Finding] = {}
    program, nodes = diagnosis.job.program(training=True), Nodes(diagnosis, patched)
    space = diagnosis.job.space
    parts = [
        (key, part) for key, same in by_site.items() for part in (regions.by_axis(same, space) if space else [same])
    ]
    for key, same in parts:
        if key.is_warning and key._replace(is_warning=False) in by_site:
            continue  # a warning adds nothing to an error at the same place
        is_gone = patched is not None and key not in still_there and not _went_unseen(diagnosis, same)
        finding = _finding(program, diagnosis.job, same, is_gone and not _owes_it_to_a_stand_in(diagnosis, same))
        if patched is not None and finding.repair and not finding.fixed and not finding.not_repaired:
            finding = replace(finding, not_repaired="the fault was still there with the repair in place")
        if space:
            finding = regions.placed(finding, union_of(claim.points for claim in same), space)
        cause = _cause(finding)
        if cause in groups:
            groups[cause] = _joined(groups[cause], finding, space)
        else:
            fault = same[0].fault
            before, after = nodes.changed_lines(fault) if finding.fixed else ("", "")
            groups[cause] = replace(finding, node=nodes.name(fault), code_before=before, code_after=after)
    found = editing.without_conflicts(list(groups.values()))
    return sorted(found, key=lambda finding: (finding.is_excused, finding.severity != "error"))


def _cause(finding: Finding) -> tuple[Any, ...]:
    """Return the key under which findings are joined into one."""
    # Each level of a U-Net fails at lengths of its own, for one reason.
    sizes = finding.sizes if finding.axis == BATCH_AXIS else None
    return finding.code, finding.location, finding.message, sizes, finding.fixed, finding.severity, finding.accepted


def _joined(first: Finding, other: Finding, space: Space | None) -> Finding:
    not_edited = first.not_edited or other.not_edited
    changes = () if not_edited else tuple(dict.fromkeys(first.changes + other.changes))
    modules = tuple(dict.fromkeys(first.modules + other.modules))
    joined = replace(first, modules=modules, changes=changes, not_edited=not_edited)
    points = regions.points_of(first) | regions.points_of(other)
    return regions.placed(joined, points, space) if space else joined


def _went_unseen(diagnosis: Diagnosis, same: list[Claim]) -> bool:
    """Whether a fault with no repair of its own may be missing from the last round only because that is undecided."""
    if any(claim.key in diagnosis.plan for claim in same):
        return False
    last = diagnosis.rounds[-1]
    sizes = diagnosis.job.batches.containing(union(entry.points.sizes for entry in last.undecided))
    points = union_of(entry.points for entry in last.undecided_points)
    return any(claim.sizes & sizes or claim.points & points for claim in same)


def _owes_it_to_a_stand_in(diagnosis: Diagnosis, same: list[Claim]) -> bool:
    """Whether a fault may be gone only by a repair that cannot be delivered."""
    for claim in same:
        if claim.key and claim.key in diagnosis.plan:
            return not can_be_delivered(claim.key)
    return any(a.sizes & b.sizes or a.points & b.points for a in same for b in diagnosis.looked_behind)


def _finding(program: Program, job: Job, same: list[Claim], fixed: bool) -> Finding:
    """Return the finding for the claims that one rule has made about one site."""
    same = sorted(same, key=_speaks_first)
    first, fault = same[0], same[0].fault
    failures = [failure for claim in same for failure in claim.fault.explains]
    failure = min(failures, key=lambda f: (f.location == fault.location, bool(f.run.grid), f.sizes.first), default=None)
    module, place = job.module_at(fault.site), job.places.of(fault)
    repair = None if isinstance(fault.repair, Bypass) else fault.repair
    obstacle = _NOT_IN_THE_MODEL if fault.site.is_outside else first.obstacle
    acceptance = first.accepted[0] if all(claim.accepted for claim in same) else None
    edited = editing.apply(fault, place)
    surfaces = failure.location if failure and failure.location != fault.location else None
    case = _special_case(same, failures)
    return Finding(
        code=first.rule.code,
        rule=first.rule.name,
        message=fault.message,
        module=module,
        location=place.location,
        sizes=union(claim.sizes for claim in same),
        fixed=fixed,
        evidence=min(map(_evidence, same), key=_EVIDENCE.index).value,
        severity="warning" if fault.warning else "error",
        modes=tuple(dict.fromkeys(_mode(claim.training) for claim in same)),
        modules=(module,),
        module_type=_module_type(program, fault.site),
        detail=fault.detail,
        error=failure.message if failure else "",
        surfaces=surfaces,
        repair=repair.summary if repair else "",
        not_repaired=obstacle if repair else "",
        suggestion=edited.suggestion,
        source=place.location.lines_around() if place.is_telling else (),
        rows=_rows(job, failures),
        sequence=(*case.before, case.size) if case and case.before else (),
        sample=case.suspect if case and isinstance(case.suspect, int) else None,
        sample_files=job.data.samples.files_of(case.suspect) if case and job.data else (),
        occasion=case.note if case else "",
        columns=place.columns,
        at_its_line=place.is_telling,
        built=place.built.location if place.built else None,
        accepted=acceptance.account if acceptance else "",
        accepted_in_source=bool(acceptance and acceptance.comment),
        changes=edited.changes,
        not_edited=edited.obstacle,
        symptom=failure.kind.name if failure else "",
    )


def _speaks_first(claim: Claim) -> tuple[Any, ...]:
    """Return the key that sorts first the claim whose words the finding takes: one with a repair, then a failure."""
    place = -len(claim.fault.sizes) if claim.in_grid else claim.sizes.first
    return claim.fault.repair is None, not claim.fault.explains, claim.in_grid, place


def _module_type(program: Program, site: Site) -> str:
    return "" if site.module == OUTSIDE else type(program.module(site.module)).__name__


def _special_case(same: list[Claim], failures: list[Failure]) -> Case | None:
    """Return the loader's samples that show a fault, or else the shortest sequence of steps.

    None if it needs neither.
    """
    runs = [failure.run for failure in failures] or [claim.fault.run for claim in same if claim.fault.run]
    cases = [run.case for run in runs if run.case.samples or run.case.before]
    return min(cases, key=lambda case: len(case.before), default=None)


def _rows(job: Job, failures: list[Failure]) -> tuple[int, ...]:
    """Return the example's rows in a batch that shows the fault. Empty unless it depends on the data."""
    for failure in sorted(failures, key=lambda failure: failure.run.case.rows is None):
        case = failure.run.case
        is_selected = failure.run.real and any(value.selected for value in failure.operands)
        if not case.force and not job.data and (case.rows or (is_selected and job.example.function is None)):
            return tuple(row % job.example.size for row in case.rows or range(case.size))
    return ()


def _evidence(claim: Claim) -> Evidence:
    fault = claim.fault
    if fault.evidence or fault.run is None:
        return fault.evidence or Evidence.PREDICTED
    if fault.run.case.before and all(failure.inferred for failure in fault.explains):
        return Evidence.INFERRED  # some of the steps were leapt over
    if fault.run.real and (not fault.run.inferred or claim.in_grid or fault.run.size in fault.sizes):
        return Evidence.REPRODUCED
    return Evidence.INFERRED if fault.run.inferred else Evidence.PREDICTED
