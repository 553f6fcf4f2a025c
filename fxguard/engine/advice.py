"""What a report says beyond its findings: about an epoch, about other lengths, and how large a batch fits in memory."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..contract.faults import UnknownFailure
from ..core import private, tree
from ..diagnose.job import Job
from ..diagnose.rounds import Diagnosis
from ..errors import describe
from ..grid import BATCH_AXIS
from ..isolate import machine
from ..report.report import Report
from ..verify import memory
from . import epoch_notes
from .remedies import OtherLoader

_RESIZED = (
    "The inputs at other lengths are the example's, resized. If an error is about their values, pass a function that "
    "makes an example of any length."
)


def with_advice(
    report: Report, diagnosis: Diagnosis, budget: memory.Budget | None, others: Iterable[OtherLoader]
) -> Report:
    """Return the report with its notes on an epoch, and with an estimate of memory if there is a budget.

    `others` are the job's other loaders with the same batch size. They are read only if a new size is to be named.
    """
    job = replace(diagnosis.job, modes=tuple(swept.training for swept in diagnosis.rounds[0].sweeps))
    if job.batches.epoch and not job.loader.has_no_batch:
        report = epoch_notes.added_to(report, job, job.batches.epoch, others)
    if _may_be_of_our_making(report, job):
        report = replace(report, notes=(*report.notes, _RESIZED))
    return _with_memory_estimate(report, diagnosis, job, budget) if budget else report


def _with_memory_estimate(report: Report, diagnosis: Diagnosis, job: Job, budget: memory.Budget) -> Report:
    traces = [cover.trace for swept in diagnosis.rounds[0].sweeps for cover in swept.covers]
    is_compiled = any(private.is_foreign_operator(call.function) for trace in traces for call in trace.calls)
    can_fake = not (is_compiled or job.example.lists or any(trace.extension or trace.needs_data for trace in traces))
    program = job.program(training=bool(budget.optimizer) or job.modes == (True,)).with_repairs(diagnosis.repairs)
    try:
        return replace(report, memory=memory.estimate(program, budget, can_fake))
    except machine.DeviceLost as lost:
        reason = f"{lost}. {machine.RESTART}"
    except (memory.Unmeasurable, machine.OwnError) as error:
        reason = str(error)
    except (Exception, machine.OutOfMemory) as error:
        reason = describe(error)
    return replace(report, notes=(*report.notes, f"Memory was not estimated: {reason}"))


def _may_be_of_our_making(report: Report, job: Job) -> bool:
    """Whether no rule explains a failure at other lengths, in inputs whose whole numbers may have a meaning."""
    if not (job.example.axis_layout and job.example.axis_layout.resizes):
        return False
    has_whole_numbers = not all(tensor.is_floating_point() for tensor in tree.tensors(job.example.inputs))
    return has_whole_numbers and any(f.code == UnknownFailure.code and f.axis != BATCH_AXIS for f in report.findings)
