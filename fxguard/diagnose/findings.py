"""Turn a diagnosis into a report."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import fx, nn

from ..contract.faults import UnknownFailure
from ..emit.clone import clone
from ..emit.graph import give_graph
from ..emit.plain import is_traced
from ..report.model import Finding, Parity, Undecided
from ..report.report import Report
from ..run.machine import RESTART, DeviceLost
from ..sizes import SizeSet, union
from .job import Job
from .rounds import Diagnosis, Found, Key

_EVIDENCE = ("reproduced", "predicted", "inferred")


def build(
    diagnosis: Diagnosis,
    patched: nn.Module | None = None,
    parity: Sequence[Parity] = (),
    withdrawn: Mapping[Key, str] | None = None,
) -> Report:
    """`patched` is None for `check`, whose repairs only serve to see past one failure to the next."""
    job, first, last = diagnosis.job, diagnosis.rounds[0], diagnosis.rounds[-1]
    findings = _findings(diagnosis, patched, withdrawn or {})
    failing = first.failing | (union(f.sizes for f in findings if f.severity == "error") & _undecided(diagnosis, 0))
    remaining = last.failing if patched is not None else failing
    undecided = _undecided(diagnosis, -1 if patched is not None else 0)
    studies = [*first.studies, *last.studies]
    inferred = union(r.sizes - [r.size] for s in studies for r in s.runs if r.inferred)
    inferred |= union(failure.sizes for s in studies for failure in s.failures if failure.inferred)
    return Report(
        model=type(job.model).__name__,
        checked=job.batches.requested,
        failing=failing,
        remaining=remaining,
        undecided=Undecided.of(undecided - remaining, undecided.reason),
        findings=tuple(findings),
        parity=tuple(parity),
        ran=union(study.runner.ran for study in studies),
        inferred=job.batches.containing(inferred) - undecided,
        transformed=patched is not None,
        modes=tuple(_mode(study.training) for study in first.studies),
        replicas=job.batches.replicas,
        device=str(job.placement.device),
        target=job.target,
        notes=tuple(diagnosis.notes),
    )


def after_lost_device(diagnosis: Diagnosis, lost: DeviceLost, transformed: bool) -> Report:
    """What was found up to then still fails. Nothing else is decided, and no repair could be verified."""
    job = diagnosis.job
    findings = _findings(diagnosis, None, {}) if diagnosis.rounds else []
    failing = diagnosis.rounds[0].failing if diagnosis.rounds else SizeSet()
    if lost.by_original and lost.size and (sizes := job.batches.containing(SizeSet([lost.size]))):
        findings.insert(0, _spoilt_context(job, lost, sizes))
        failing |= sizes
    when = f"at batch {lost.size}" if lost.size else "while a kernel was probed alone"
    note = f"The work ended {when}, with {lost}. {RESTART}"
    if transformed:
        note += " No repair could be verified, so none was made."
    return Report(
        model=type(job.model).__name__,
        checked=job.batches.requested,
        failing=failing,
        remaining=failing,
        undecided=Undecided.of(
            job.batches.requested - failing, f"the CUDA context was lost {when}; restart the process"
        ),
        findings=tuple(findings),
        transformed=transformed,
        modes=tuple(map(_mode, job.modes)),
        replicas=job.batches.replicas,
        device=str(job.placement.device),
        target=job.target,
        notes=(*diagnosis.notes, note),
    )


def _spoilt_context(job: Job, lost: DeviceLost, sizes: SizeSet) -> Finding:
    module = ".".join(filter(None, (job.prefix, lost.module)))
    return Finding(
        code=UnknownFailure.code,
        rule=UnknownFailure.name,
        message="A kernel spoils the CUDA context",
        module=module,
        location=lost.location or job.subject(lost.training).location(),
        sizes=sizes,
        modes=(_mode(lost.training),),
        modules=(module,),
        module_type=type(job.model.get_submodule(lost.module)).__name__,
        error=str(lost),
        suggestion="CUDA reports this late, so the cause may be on an earlier line: "
        'check again with CUDA_LAUNCH_BLOCKING=1, or with device="cpu"',
    )


def _mode(training: bool) -> str:
    return "train" if training else "eval"


def _undecided(diagnosis: Diagnosis, round_number: int) -> Undecided:
    entries = [entry for study in diagnosis.rounds[round_number].studies for entry in study.undecided if entry[0]]
    sizes = diagnosis.job.batches.containing(union(sizes for sizes, _ in entries))
    return Undecided.of(sizes, "; ".join(dict.fromkeys(reason for _, reason in entries)))


def _findings(diagnosis: Diagnosis, patched: nn.Module | None, withdrawn: Mapping[Key, str]) -> list[Finding]:
    def identity(found: Found) -> tuple[Any, ...]:
        return found.rule.code, found.fault.site, found.fault.location, found.fault.warning

    by_site: dict[Any, list[Found]] = {}
    for found in diagnosis.found:
        by_site.setdefault(identity(found), []).append(found)
    still_there = set(map(identity, diagnosis.rounds[-1].found))
    groups: dict[Any, Finding] = {}
    for key, same in by_site.items():
        if key[3] and (*key[:3], False) in by_site:
            continue  # a warning adds nothing to an error at the same place
        finding = _finding(diagnosis, same, patched is not None and key not in still_there, withdrawn)
        if patched is not None and finding.repair and not finding.fixed and not finding.not_repaired:
            finding = replace(finding, not_repaired="the fault was still there with the repair in place")
        cause = (finding.code, finding.location, finding.message, finding.sizes, finding.fixed, finding.severity)
        if cause in groups:
            groups[cause] = replace(
                groups[cause], modules=tuple(dict.fromkeys(groups[cause].modules + finding.modules))
            )
        else:
            shown = patched is not None and finding.fixed
            groups[cause] = _with_code(finding, diagnosis, patched, same[0]) if shown else finding
    return sorted(groups.values(), key=lambda finding: finding.severity != "error")


def _finding(diagnosis: Diagnosis, same: list[Found], fixed: bool, withdrawn: Mapping[Key, str]) -> Finding:
    job = diagnosis.job
    same = sorted(same, key=lambda f: (f.fault.repair is None, not f.fault.explains, f.sizes.first))
    first, fault = same[0], same[0].fault
    failures = [failure for found in same for failure in found.fault.explains]
    failure = min(failures, key=lambda f: (f.location == fault.location, f.sizes.first), default=None)
    evidence = {_evidence(found) for found in same}
    module = ".".join(filter(None, (job.prefix, fault.site.module)))
    lines = [(fault.location.line + d, fault.location.text(d)) for d in range(-2, 3) if fault.location.line + d > 0]
    return Finding(
        code=first.rule.code,
        rule=first.rule.name,
        message=fault.message,
        module=module,
        location=fault.location,
        sizes=union(found.sizes for found in same),
        fixed=fixed,
        evidence="inferred"
        if "inferred" in evidence and "reproduced" not in evidence
        else min(evidence, key=_EVIDENCE.index),
        severity="warning" if fault.warning else "error",
        modes=tuple(dict.fromkeys(_mode(found.training) for found in same)),
        modules=(module,),
        module_type=type(job.model.get_submodule(fault.site.module)).__name__,
        detail=fault.detail,
        error=failure.message if failure else "",
        surfaces=failure.location if failure and failure.location != fault.location else None,
        repair=fault.repair.summary if fault.repair else "",
        not_repaired=f"withdrawn: {withdrawn[first.key]}" if first.key in withdrawn and first.key else first.obstacle,
        suggestion=fault.suggestion,
        source=tuple(lines) if any(text for _, text in lines) else (),
    )


def _evidence(found: Found) -> str:
    fault = found.fault
    if fault.evidence or fault.run is None:
        return fault.evidence or "predicted"
    if fault.run.real and (not fault.run.inferred or fault.run.size in fault.sizes):
        return "reproduced"
    return "inferred" if fault.run.inferred else "predicted"


def _with_code(finding: Finding, diagnosis: Diagnosis, patched: Any, found: Found) -> Finding:
    """Add the code of the nearest graph around the repair, before and after."""
    parts = found.fault.site.module.split(".")
    for depth in range(len(parts), -1, -1):
        path = ".".join(parts[:depth])
        after = patched.get_submodule(".".join(filter(None, (diagnosis.job.prefix, path))))
        if isinstance(after, fx.GraphModule) and (is_traced(after) or not depth):
            before: Any = clone(diagnosis.job.model.get_submodule(path))
            if not isinstance(before, fx.GraphModule):
                give_graph(before)
            return replace(finding, code_before=before._code.strip(), code_after=after._code.strip())
    return finding
