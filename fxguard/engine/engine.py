"""Take a prepared job through to its report. Call these inside `sandbox.isolated`."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from torch import nn

from ..core import private
from ..diagnose import findings
from ..diagnose.job import Job
from ..diagnose.nodes import Nodes
from ..diagnose.rounds import diagnose
from ..emit.emit import Graphs, emit
from ..errors import UsageError
from ..repair import Plan
from ..report.model import Undecided
from ..report.report import Report
from ..sizes import SizeSet
from ..verify.parity import diagnose_and_verify
from . import support
from .advice import with_advice
from .options import Options, validate
from .prepare import DEFAULT_BATCH


class Transformed(NamedTuple):
    model: nn.Module
    report: Report
    plan: Plan | None  # in the caller's model; None if the device was lost


def check_job(job: Job) -> Report:
    diagnosis = diagnose(job, prove_again=False)
    if diagnosis.lost:
        return _with_missed(findings.after_lost_device(diagnosis, diagnosis.lost, transformed=False))
    return _with_missed(with_advice(findings.build(diagnosis), diagnosis))


def transform_job(job: Job, model: nn.Module, inplace: bool) -> Transformed:
    """`model` is the caller's. With `inplace` it is given back as it is, and the plan has yet to be put into it."""
    if job.program(True).is_meta:
        raise UsageError("a repair cannot be verified on the meta device: use fxguard.check, or load the weights")
    support.try_features_of_patched_models()
    patched, report, plan = _transform(job, model, inplace)
    return Transformed(patched, _with_missed(report), plan)


def _transform(job: Job, model: nn.Module, inplace: bool) -> Transformed:
    diagnosis, parity = diagnose_and_verify(job, inplace)
    if diagnosis.lost:
        report = findings.after_lost_device(diagnosis, diagnosis.lost, transformed=True)
        return Transformed(model if inplace else emit(model, []), report, None)
    plan = [(replace(site, module=job.path_of(site.module)), repair) for site, repair in diagnosis.delivered]
    patched = emit(model, plan, (diagnosis.graphs or Graphs()).moved(job.path_of))
    inner = patched.get_submodule(job.prefix)
    report = with_advice(findings.build(diagnosis, inner, parity), diagnosis)
    if inplace:
        return Transformed(model, report, plan)
    nodes = Nodes(diagnosis, inner)
    nodes.annotate(patched)
    return Transformed(patched, replace(report, notes=(*report.notes, *nodes.notes())), plan)


def _with_missed(report: Report) -> Report:
    return replace(report, notes=(*report.notes, *support.notes()))


def unchecked(model: nn.Module, options: Options, error: private.Unavailable, transformed: bool) -> Report:
    """The report on a model that this torch does not let fxguard run."""
    sizes = validate(options).requested or SizeSet(range(1, DEFAULT_BATCH + 1))
    undecided, scope = Undecided.of(sizes, str(error)), "Nothing was checked."
    return Report(type(model).__name__, sizes, SizeSet(), SizeSet(), undecided, transformed=transformed, scope=scope)
