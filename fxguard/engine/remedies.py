"""Try the changes to a loader that would keep an epoch clear of its faults: `drop_last`, and other batch sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..batches import Epoch, Runs
from ..contract.faults import UnknownFailure
from ..contract.loader import LoaderFacts
from ..diagnose import findings
from ..diagnose.job import Job
from ..diagnose.rounds import diagnose
from ..errors import UsageError
from ..report.report import Report
from ..sizes import LARGEST, SizeSet, union


class OtherLoader(NamedTuple):
    """Another loader of the same job. It has the same batch size, which may well come from the same setting."""

    name: str
    job: Job | None  # None if it cannot be checked


class Remedies(NamedTuple):
    drops_last: bool = False
    batch_sizes: Sequence[int] = ()  # the nearest below and above the epoch's
    other_loaders: Sequence[str] = ()  # for which those were tried too


def find(report: Report, job: Job, epoch: Epoch, others: Iterable[OtherLoader]) -> Remedies:
    """Return what helps against the report's errors. Raises DeviceLost if a run spoils the CUDA context."""
    if any(finding.sequence and finding.occasion for finding in report.findings):
        # Which step of the run fails follows from all earlier ones, so the sizes alone do not say what would work.
        dropping = replace(epoch, drop_last=True)
        return Remedies(_may_drop(report, epoch) and not _unsafe_among(job, dropping.steps, dropping.runs))
    candidates = _candidates(job, epoch)
    unsafe = report.failing | report.accepted | report.undecided | _unsafe_among(job, _steps_of(epoch, candidates))
    drops_last = _may_drop(report, epoch) and epoch.batch_size not in unsafe
    safe, names = _avoiding(unsafe, epoch, candidates), []
    for other in others if safe else ():
        safe = _safe_for(other, safe)
        names.append(other.name)
    below = [size for size in safe if size < epoch.batch_size]
    above = [size for size in safe if size > epoch.batch_size]
    return Remedies(drops_last, below[-1:] + above[:1], names)


def _may_drop(report: Report, epoch: Epoch) -> bool:
    """Whether the epoch has a short last batch, and fails in training. An evaluation must drop no sample."""
    errors = [finding for finding in report.findings if finding.severity == "error"]
    return len(epoch.steps) == 2 and any("train" in finding.modes for finding in errors)


def _candidates(job: Job, epoch: Epoch) -> list[int]:
    """Return the batch sizes near the epoch's, the example's size, and the smaller powers of two."""
    reach, own = job.policy.nearby_batch_sizes, epoch.batch_size
    near = range(max(own - reach, 1), min(own + reach, LARGEST) + 1)
    return sorted({*near, job.example.size, *(2**power for power in range(own.bit_length()))})


def _steps_of(epoch: Epoch, batch_sizes: Iterable[int]) -> list[int]:
    return [step for size in batch_sizes for step in replace(epoch, batch_size=size).steps]


def _unsafe_among(job: Job, sizes: Iterable[int], runs: Runs = ()) -> SizeSet:
    """Check the job at these sizes, on ordinary samples and with no fault accepted, and return those not to advise.

    A warning counts too, such as one that samples mix, unless it is of a fault that a repair only guards against.
    """
    batches = replace(job.batches, requested=SizeSet(sizes), epoch=None, runs=runs)
    policy = replace(job.policy, every_size_cost=job.policy.nearby_every_size_cost)
    job = replace(job, batches=batches, space=None, policy=policy, data=None, loader=LoaderFacts(), accepting=None)
    diagnosis = diagnose(job, prove_again=False)
    if diagnosis.lost:
        raise diagnosis.lost
    report = findings.build(diagnosis)
    warned = union(claim.sizes for claim in diagnosis.claims if not claim.fault.repair)
    return report.failing | report.undecided | warned | _working_by_chance(report)


def _working_by_chance(report: Report) -> SizeSet:
    """Return the one number of rows above 1 on which a model runs, if no rule knows why it fails on the others.

    The batch axis has then most likely met another axis of that length, and the samples mix there.
    """
    working = (report.checked - report.failing).above(1)
    is_unexplained = any(finding.code == UnknownFailure.code for finding in report.findings)
    return working if is_unexplained and len(working) == 1 else SizeSet()


def _avoiding(unsafe: SizeSet, epoch: Epoch, candidates: Iterable[int]) -> list[int]:
    """Return the batch sizes that give the epoch some steps, and none of an unsafe size."""
    steps = {size: _steps_of(epoch, [size]) for size in candidates}
    return [size for size, sizes in steps.items() if sizes and not unsafe & sizes]


def _safe_for(other: OtherLoader, candidates: list[int]) -> list[int]:
    epoch = other.job.batches.epoch if other.job else None
    if other.job is None or epoch is None or not (steps := _steps_of(epoch, candidates)):
        return []
    try:
        return _avoiding(_unsafe_among(other.job, steps), epoch, candidates)
    except UsageError:  # its step runs at no size
        return []
