"""Turn a diagnosis into a report."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..contract.cover import Failure
from ..contract.faults import Evidence, UnknownFailure
from ..contract.records import Case
from ..grid import BATCH_AXIS, spell
from ..repair import Site
from ..report.model import Finding, Parity, Undecided
from ..report.report import Report
from ..run.machine import RESTART, DeviceLost
from ..run.program import Program
from ..run.stepper import OUTSIDE, is_outside
from ..sizes import SizeSet, union
from . import regions, scope
from .claims import Claim
from .job import Job
from .nodes import Nodes
from .rounds import Diagnosis
from .space import Space

_EVIDENCE = (Evidence.REPRODUCED, Evidence.INFERRED, Evidence.PREDICTED)  # a finding has the first that its faults have
_LINES_AROUND = 2
_NOT_IN_THE_MODEL = "this code is outside the model, so it has to be edited"


def build(diagnosis: Diagnosis, patched: nn.Module | None = None, parity: Sequence[Parity] = ()) -> Report:
    """`patched` is the job's model as emitted. It is None for `check`, which repairs only to see past a failure."""
    first, last = diagnosis.rounds[0], diagnosis.rounds[-1]
    findings = _findings(diagnosis, patched)
    later = union(claim.sizes for claim in diagnosis.claims if not claim.fault.warning)
    failing = first.failing | (later & _undecided(diagnosis, 0))
    remaining = last.failing | _left_outside(diagnosis) if patched is not None else failing
    undecided = _undecided(diagnosis, -1 if patched is not None else 0)
    shown = scope.grounds(diagnosis, -1 if patched is not None else 0, undecided)
    space = diagnosis.job.space
    in_grid = regions.of(diagnosis, space, patched is not None, shown.inferred) if space else None
    return replace(
        _blank_report(diagnosis, transformed=patched is not None),
        failing=failing,
        remaining=remaining,
        undecided=Undecided.of(undecided - remaining, undecided.reason),
        findings=tuple(findings),
        parity=tuple(parity),
        ran=union(round_.ran for round_ in diagnosis.rounds),
        inferred=shown.inferred,
        scope=scope.describe(diagnosis, shown, in_grid),
        regions=in_grid,
        modes=tuple(_mode(swept.training) for swept in first.sweeps),
    )


def _left_outside(diagnosis: Diagnosis) -> SizeSet:
    return union(claim.sizes for claim in diagnosis.repaired_outside)


def _blank_report(diagnosis: Diagnosis, transformed: bool) -> Report:
    job = diagnosis.job
    return Report(
        model=type(job.model).__name__,
        checked=job.batches.requested,
        failing=SizeSet(),
        remaining=SizeSet(),
        transformed=transformed,
        modes=tuple(map(_mode, job.modes)),
        replicas=job.replicas,
        example_size=job.example.size,
        device=str(job.placement.device),
        target=job.target,
        notes=(*diagnosis.notes, *(f"The check is incomplete: {error}." for error in diagnosis.errors)),
    )


def after_lost_device(diagnosis: Diagnosis, lost: DeviceLost, transformed: bool) -> Report:
    """What was found up to then still fails. Nothing else is decided, and no repair could be verified."""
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
    return regions.placed(finding, job.space.at_any_length(sizes) & job.space.grid.box(lengths), job.space)


def _mode(training: bool) -> str:
    return "train" if training else "eval"


def _undecided(diagnosis: Diagnosis, round_number: int) -> Undecided:
    entries = [(sizes, reason) for sizes, reason in diagnosis.rounds[round_number].undecided if sizes]
    entries += [(diagnosis.job.batches.local, error) for error in diagnosis.errors]
    sizes = diagnosis.job.batches.containing(union(sizes for sizes, _ in entries))
    return Undecided.of(sizes, "; ".join(dict.fromkeys(reason for _, reason in entries)))


def _findings(diagnosis: Diagnosis, patched: nn.Module | None) -> list[Finding]:
    def identity(claim: Claim) -> tuple[Any, ...]:
        return claim.rule.code, claim.fault.site, claim.fault.location, claim.fault.warning

    by_site: dict[Any, list[Claim]] = {}
    for claim in diagnosis.claims:
        by_site.setdefault(identity(claim), []).append(claim)
    still_there = set(map(identity, diagnosis.rounds[-1].claims))
    groups: dict[Any, Finding] = {}
    program, nodes = diagnosis.job.program(training=True), Nodes(diagnosis, patched)
    space = diagnosis.job.space
    parts = [
        (key, part) for key, same in by_site.items() for part in (regions.by_axis(same, space) if space else [same])
    ]
    for key, same in parts:
        if key[3] and (*key[:3], False) in by_site:
            continue  # a warning adds nothing to an error at the same place
        is_gone = patched is not None and key not in still_there
        finding = _finding(program, diagnosis.job, same, is_gone and not _owes_it_to_the_step(diagnosis, same))
        if patched is not None and finding.repair and not finding.fixed and not finding.not_repaired:
            finding = replace(finding, not_repaired="the fault was still there with the repair in place")
        if space:
            finding = regions.placed(finding, union(claim.points for claim in same), space)
        # Each level of a U-Net fails at lengths of its own, for one reason.
        sizes = finding.sizes if finding.axis == BATCH_AXIS else None
        cause = (finding.code, finding.location, finding.message, sizes, finding.fixed, finding.severity)
        if cause in groups:
            groups[cause] = _joined(groups[cause], finding, space)
        else:
            fault = same[0].fault
            before, after = nodes.changed_lines(fault) if finding.fixed else ("", "")
            groups[cause] = replace(finding, node=nodes.name(fault), code_before=before, code_after=after)
    return sorted(groups.values(), key=lambda finding: finding.severity != "error")


def _joined(first: Finding, other: Finding, space: Space | None) -> Finding:
    joined = replace(first, modules=tuple(dict.fromkeys(first.modules + other.modules)))
    points = union(finding.region.points for finding in (first, other) if finding.region)
    return regions.placed(joined, points, space) if space else joined


def _owes_it_to_the_step(diagnosis: Diagnosis, same: list[Claim]) -> bool:
    """Whether a fault may be gone only by a repair that cannot be delivered."""
    if any(claim.key in diagnosis.plan for claim in same):
        return is_outside(same[0].fault.site)
    outside = union(claim.points for claim in diagnosis.repaired_outside)
    return any(claim.sizes & _left_outside(diagnosis) or claim.points & outside for claim in same)


def _finding(program: Program, job: Job, same: list[Claim], fixed: bool) -> Finding:
    same = sorted(same, key=_speaks_first)
    first, fault = same[0], same[0].fault
    failures = [failure for claim in same for failure in claim.fault.explains]
    failure = min(failures, key=lambda f: (f.location == fault.location, bool(f.run.grid), f.sizes.first), default=None)
    module, module_type = _owner(program, job, fault.site)
    obstacle = _NOT_IN_THE_MODEL if fault.repair and is_outside(fault.site) else first.obstacle
    case = _special_case(same, failures)
    offsets = range(max(-_LINES_AROUND, 1 - fault.location.line), _LINES_AROUND + 1)
    lines = [(fault.location.line + offset, fault.location.text(offset)) for offset in offsets]
    return Finding(
        code=first.rule.code,
        rule=first.rule.name,
        message=fault.message,
        module=module,
        location=fault.location,
        sizes=union(claim.sizes for claim in same),
        fixed=fixed,
        evidence=min(map(_evidence, same), key=_EVIDENCE.index).value,
        severity="warning" if fault.warning else "error",
        modes=tuple(dict.fromkeys(_mode(claim.training) for claim in same)),
        modules=(module,),
        module_type=module_type,
        detail=fault.detail,
        error=failure.message if failure else "",
        surfaces=failure.location if failure and failure.location != fault.location else None,
        repair=fault.repair.summary if fault.repair else "",
        not_repaired=obstacle,
        suggestion=fault.suggestion,
        source=tuple(lines) if any(text for _, text in lines) else (),
        rows=_rows(job, failures),
        sequence=(*case.before, case.size) if case and case.before else (),
        sample=case.suspect if case and isinstance(case.suspect, int) else None,
        occasion=case.note if case else "",
    )


def _speaks_first(claim: Claim) -> tuple[Any, ...]:
    """Of the grid's claims, that of the most points is the most telling."""
    place = -len(claim.fault.sizes) if claim.in_grid else claim.sizes.first
    return claim.fault.repair is None, not claim.fault.explains, claim.in_grid, place


def _owner(program: Program, job: Job, site: Site) -> tuple[str, str]:
    """The path and the class of the module at a site."""
    if not is_outside(site):
        return job.path_of(site.module), type(program.module(site.module)).__name__
    return OUTSIDE, "" if site.module == OUTSIDE else type(program.module(site.module)).__name__


def _special_case(same: list[Claim], failures: list[Failure]) -> Case | None:
    """The loader's samples that show a fault, or else the shortest sequence of steps. None if it needs neither."""
    runs = [failure.run for failure in failures] or [claim.fault.run for claim in same if claim.fault.run]
    cases = [run.case for run in runs if run.case.samples or run.case.before]
    return min(cases, key=lambda case: len(case.before), default=None)


def _rows(job: Job, failures: list[Failure]) -> tuple[int, ...]:
    """The example's rows in a batch that shows the fault. Empty unless it depends on the data."""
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
