"""Say which step of an epoch fails and what would avoid that, or that no step fails."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..batches import Epoch
from ..core.wording import counted
from ..diagnose.job import Job
from ..grid import BATCH_AXIS
from ..isolate import machine
from ..report.model import Finding, undecided_anywhere
from ..report.report import Report
from ..sizes import SizeSet
from . import remedies
from .remedies import OtherLoader


def added_to(report: Report, job: Job, epoch: Epoch, others: Iterable[OtherLoader]) -> Report:
    errors = [finding for finding in report.findings if finding.severity == "error"]
    if errors:
        notes = [*_failing_steps(errors, epoch), *_ways_around(report, errors, job, epoch, others)]
        return replace(report, notes=(*notes, *report.notes))
    return report if undecided_anywhere(report) else report.with_asides([_all_steps_work(report, job, epoch)])


def _failing_steps(errors: list[Finding], epoch: Epoch) -> list[str]:
    by_size = [finding for finding in errors if finding.axis == BATCH_AXIS and not finding.occasion]
    notes = []
    for size in epoch.steps:
        if finding := next((each for each in by_size if size in each.sizes), None):
            step = "Each full step" if size == epoch.batch_size else "The last step of each epoch"
            samples = counted(size, "sample") + (" per rank" if epoch.ranks > 1 else "")
            notes.append(f"{step} has {samples}, and fails at {finding.location}.")
            if not SizeSet(epoch.steps) - finding.sizes:
                break  # the last step only meets the same fault again
    if late := next(filter(_is_a_step_of_the_run, errors), None):
        notes.append(f"With batches of {epoch.batch_size}, {late.occasion}.")
    return notes


def _is_a_step_of_the_run(finding: Finding) -> bool:
    """Whether a finding's occasion names a step of the run, rather than a sample."""
    return bool(finding.sequence and finding.occasion) and finding.sample is None


def _ways_around(
    report: Report, errors: list[Finding], job: Job, epoch: Epoch, others: Iterable[OtherLoader]
) -> list[str]:
    """Return a sentence on the changes to the loader that were tried and help, if any do."""
    if any(finding.axis != BATCH_AXIS for finding in errors):
        return []  # a length is at fault
    if any(finding.occasion and not _is_a_step_of_the_run(finding) for finding in errors):
        return []  # a sample is, in a batch of any size
    try:
        found = remedies.find(report, job, epoch, others)
    except machine.DeviceLost as lost:
        return [f"The search for a safe batch size ended with {lost}. {machine.RESTART}"]
    ways = ["drop_last=True"] if found.drops_last else []
    if found.batch_sizes:
        loaders = " and ".join(["this data set", *found.other_loaders])
        ways.append(f"a batch size of {' or '.join(map(str, found.batch_sizes))} for {loaders}")
    return [f"Tried, and safe with no patch: {', or '.join(ways)}."] if ways else []


def _all_steps_work(report: Report, job: Job, epoch: Epoch) -> str:
    steps = f"batches of {' and '.join(map(str, epoch.steps))}"
    data = "the samples that were run" if job.data else "the example's rows"
    if not_run := job.batches.containing(job.batches.local - report.ran):
        ground = "inferred from other sizes" if not_run & report.inferred else "proven from shapes"
        return f"No step of the epoch was found to fail: {steps}. Batch {not_run} was not run, but {ground}."
    if job.stepper is None:
        return f"The forward works at every step of the epoch, on {data}: {steps}. No loss was run."
    return f"Every step of the epoch works on {data}: {steps}."
