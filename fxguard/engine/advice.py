"""What a report says beyond its findings: which step of an epoch fails, and how large a batch fits in memory."""

from __future__ import annotations

from dataclasses import replace

from ..batches import Epoch
from ..contract.faults import UnknownFailure
from ..contract.loader import LoaderFacts
from ..core import private, tree
from ..diagnose import findings
from ..diagnose.job import Job
from ..diagnose.rounds import Diagnosis, diagnose
from ..errors import describe
from ..grid import BATCH_AXIS
from ..isolate import machine
from ..report.model import Finding, undecided_anywhere
from ..report.report import Report
from ..sizes import LARGEST, SizeSet
from ..verify import memory

_RESIZED = (
    "The inputs at other lengths are the example's, resized. If an error is about their values, pass a function that "
    "makes an example of any length."
)


def with_advice(report: Report, diagnosis: Diagnosis, budget: memory.Budget | None) -> Report:
    """Return the report with its notes on an epoch, and with an estimate of memory if there is a budget."""
    job = replace(diagnosis.job, modes=tuple(swept.training for swept in diagnosis.rounds[0].sweeps))
    has_no_batch = job.loader.coverage is not None and not job.loader.coverage.given
    if job.batches.epoch and not has_no_batch:
        report = replace(report, notes=(*_about_epoch(report, job, job.batches.epoch), *report.notes))
    if _may_be_of_our_making(report, job):
        report = replace(report, notes=(*report.notes, _RESIZED))
    if not budget:
        return report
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


def _about_epoch(report: Report, job: Job, epoch: Epoch) -> list[str]:
    """Return sentences that say which step of the epoch fails and what would avoid it, or that none does."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    notes = []
    for size in epoch.steps:
        finding = next((f for f in errors if f.axis == BATCH_AXIS and size in f.sizes and not f.occasion), None)
        if finding is not None:
            step = "Each full step" if size == epoch.batch_size else "The last step of each epoch"
            samples = "1 sample" if size == 1 else f"{size} samples"
            if epoch.ranks > 1:
                samples += " per rank"
            notes.append(f"{step} has {samples} and fails in {finding.module or report.model} ({finding.location}).")
    notes += [f"With batches of {epoch.batch_size}, {f.occasion}." for f in errors if _is_a_step_of_the_run(f)][:1]
    if any(finding.axis != BATCH_AXIS for finding in errors):  # another batch size would not help
        return notes
    if any(finding.occasion for finding in errors):  # the sizes alone do not say what else would work
        return notes + _about_dropping(report, job, epoch)
    if notes:
        return notes + _ways_around(report, job, epoch)
    if undecided_anywhere(report):
        return []
    steps = " and ".join(map(str, epoch.steps))
    if not_run := job.batches.containing(job.batches.local - report.ran):
        ground = "inferred from other sizes" if not_run & report.inferred else "proven from shapes"
        return [f"No step of the epoch was found to fail: {steps} samples. Batch {not_run} was not run, but {ground}."]
    if job.stepper is None:
        return [f"The forward works at every step of the epoch, on {_data(job)}: {steps} samples. No loss was run."]
    return [f"Every step of the epoch works on {_data(job)}: {steps} samples."]


def _is_a_step_of_the_run(finding: Finding) -> bool:
    """Whether a finding's occasion names a step of the run, rather than a sample."""
    return bool(finding.sequence and finding.occasion) and finding.sample is None


def _data(job: Job) -> str:
    return "the samples that were run" if job.data else "the example's rows"


def _about_dropping(report: Report, job: Job, epoch: Epoch) -> list[str]:
    """Advise `drop_last` if a second check shows that it helps. A short batch may shift state for a full one."""
    if len(epoch.steps) < 2 or any(
        finding.occasion and not _is_a_step_of_the_run(finding) for finding in report.findings
    ):
        return []
    dropping = replace(epoch, drop_last=True)
    batches = replace(job.batches, requested=SizeSet(dropping.steps), epoch=None, runs=dropping.runs)
    diagnosis = diagnose(
        replace(job, batches=batches, space=None, data=None, loader=LoaderFacts(), accepting=None), prove_again=False
    )
    return ["drop_last=True avoids it."] if not diagnosis.lost and findings.build(diagnosis).ok else []


def _ways_around(report: Report, job: Job, epoch: Epoch) -> list[str]:
    """Check the nearby batch sizes, and name the nearest whose epochs need no patch."""
    reach = job.policy.nearby_batch_sizes
    span = range(max(epoch.batch_size - reach, 1), min(epoch.batch_size + reach, LARGEST) + 1)
    steps = {n: replace(epoch, batch_size=n).steps for n in span}
    requested = SizeSet(size for sizes in steps.values() for size in sizes)
    batches = replace(job.batches, requested=requested, epoch=None, runs=())
    policy = replace(job.policy, every_size_cost=job.policy.nearby_every_size_cost)
    job = replace(job, batches=batches, space=None, policy=policy, data=None, loader=LoaderFacts(), accepting=None)
    diagnosis = diagnose(job, prove_again=False)
    if diagnosis.lost:
        return [f"The search for a safe batch size nearby ended with {diagnosis.lost}. {machine.RESTART}"]
    nearby = findings.build(diagnosis)
    unsafe = nearby.failing | nearby.undecided
    safe = [n for n, sizes in steps.items() if sizes and not unsafe & sizes]
    nearest = [n for n in safe if n < epoch.batch_size][-1:] + [n for n in safe if n > epoch.batch_size][:1]
    if nearest:
        notes = [f"Nearest batch sizes that are safe with no patch: {' and '.join(map(str, nearest))}."]
    else:
        notes = [f"No batch size within {reach} of this one is known to be safe with no patch."]
    if len(epoch.steps) == 2 and epoch.steps[0] not in report.failing:
        notes.append("drop_last=True also avoids it.")
    return notes
