"""Find out whether a model that fails at most sizes is healthy with its batch on another axis, as with time first.

Shapes cannot tell such a model from one that forgot `batch_first`, and an edit that mends the one breaks the other.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..core import tree
from ..diagnose import findings
from ..diagnose.job import Job
from ..diagnose.rounds import Diagnosis, diagnose
from ..errors import UsageError
from ..inputs.example import is_function
from ..report.model import Finding, undecided_anywhere
from ..report.report import Report
from ..sizes import SizeSet

#: Makes the job again, for another example and `batch_dim`.
Prepare = Callable[[Any, Any], Job]


class _Reading(NamedTuple):
    """Another way to take the caller's example."""

    axis: int
    example: Any
    batch_dim: Any  # None for an example function, whose tensors are transposed


def with_other_axis(report: Report, diagnosis: Diagnosis, example: Any, keywords: Any, prepare: Prepare) -> Report:
    """Return the report, saying first if another batch axis ends its findings. `example` is as the caller gave it."""
    job, doubted = diagnosis.job, _at_most_sizes(report)
    if not doubted or job.data or job.space or job.has_replicas or set(job.example.axes.values()) != {0}:
        return report
    for reading in _readings(job, example, keywords or {}):
        try:
            other = _if_better(prepare(reading.example, reading.batch_dim), diagnosis)
        except UsageError:  # the model rejects that
            continue
        if other:
            conditional = tuple(_on_condition(each) if each in doubted else each for each in report.findings)
            return replace(report, findings=conditional, other_batch_axis=_sentence(reading, doubted, other))
    return report


def _at_most_sizes(report: Report) -> list[Finding]:
    """Return the findings that a wrong batch axis could cause. They do not depend on the data or on earlier steps."""
    plain = [each for each in report.findings if not (each.repair or each.accepted or each.rows or each.sequence)]
    return [finding for finding in plain if 2 * len(finding.sizes) >= len(report.checked)]


def _readings(job: Job, example: Any, keywords: Mapping[str, Any]) -> Iterator[_Reading]:
    first = tree.at(job.example.inputs, next(iter(job.example.axes)))
    if not isinstance(first, torch.Tensor) or first.is_nested:
        return
    for axis in range(1, first.dim())[: job.policy.other_batch_axes]:
        if is_function(example):
            yield _Reading(axis, _transposing(example, axis), None)
            continue
        inputs = list(example) if type(example) in (tuple, list) else [example]
        inputs = list(example.values()) if isinstance(example, Mapping) else inputs
        axes = [_axis_of_length(each, first.shape[axis], axis) for each in (*inputs, *keywords.values())]
        yield _Reading(axis, example, axis if set(axes) == {axis} else axes)


def _transposing(function: Callable[[int], Any], axis: int) -> Callable[[int], Any]:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(0, axis).contiguous() if tensor.dim() > axis else tensor

    return lambda size: tree.substitute(function(size), torch.Tensor, move)


def _axis_of_length(value: Any, length: int, preferred: int) -> int | None:
    """Return the axis at which one input has the batch's length, or None if it has none."""
    shape = next((tensor.shape for tensor in tree.tensors(value) if not tensor.is_nested), ())
    axes = [axis for axis, own in enumerate(shape) if own == length]
    return preferred if preferred in axes else next(iter(axes), None)


def _if_better(job: Job, before: Diagnosis) -> Report | None:
    """Return the job's report if it has no such finding, and the rules could look at as much as before.

    Two small sizes come first, since most other axes fail at once.
    """
    small = replace(job.batches, requested=SizeSet([2, 3]), epoch=None, runs=())
    for batches in (small, job.batches):
        diagnosis = diagnose(replace(job, batches=batches), prove_again=False)
        if diagnosis.lost or _unchecked(diagnosis) - _unchecked(before):
            return None
        report = findings.build(diagnosis)
        if _at_most_sizes(report) or undecided_anywhere(report):
            return None
    return report


def _unchecked(diagnosis: Diagnosis) -> set[str]:
    return {entry for round_ in diagnosis.rounds for entry in round_.unchecked}


def _on_condition(finding: Finding) -> Finding:
    suggestion = finding.suggestion and f"if the batch is on axis 0, {finding.suggestion}"
    return replace(finding, suggestion=suggestion, changes=())


def _sentence(reading: _Reading, doubted: list[Finding], other: Report) -> str:
    codes = " and ".join(dict.fromkeys(finding.code for finding in doubted))
    outcome = f"The model is free of {codes}" if other.findings else "The model is healthy"
    remedy = "give the inputs that shape" if reading.batch_dim is None else f"pass batch_dim={reading.batch_dim}"
    return (
        f"{outcome} if its batch is on axis {reading.axis}, as when time comes first. "
        f"If that is how it takes its data, {remedy} and edit nothing."
    )
