"""Find out whether a model that fails at most sizes is healthy with its batch on another axis, as with time first.

Shapes cannot tell such a model from one that forgot `batch_first`, and an edit that mends the one breaks the other.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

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

_AXIS = 1  # of the batch, where time comes first
#: Makes the job again, for another example and `batch_dim`.
Prepare = Callable[[Any, Any], Job]


def with_other_axis(report: Report, diagnosis: Diagnosis, example: Any, keywords: Any, prepare: Prepare) -> Report:
    """Return the report, saying first if another batch axis ends its findings. `example` is as the caller gave it."""
    job, doubted = diagnosis.job, _at_most_sizes(report)
    if not doubted or not _may_take_time_first(job):
        return report
    batch_dim = None if is_function(example) else _batch_dim(job, example, keywords or {})
    try:
        other = _if_better(prepare(_transposing(example) if is_function(example) else example, batch_dim), diagnosis)
    except UsageError:  # the model rejects that
        return report
    if other is None:
        return report
    conditional = tuple(_on_condition(each) if each in doubted else each for each in report.findings)
    return replace(report, findings=conditional, other_batch_axis=_sentence(batch_dim, doubted, other))


def _at_most_sizes(report: Report) -> list[Finding]:
    """Return the findings that a wrong batch axis could cause. They do not depend on the data or on earlier steps."""
    plain = [each for each in report.findings if not (each.repair or each.accepted or each.rows or each.sequence)]
    return [finding for finding in plain if 2 * len(finding.sizes) >= len(report.checked)]


def _may_take_time_first(job: Job) -> bool:
    """A loader shows where its batch is, and DataParallel cuts axis 0 whatever the model takes."""
    if not job.policy.tries_time_first or job.data or job.space or job.has_replicas:
        return False
    return set(job.example.axes.values()) == {0} and len(_first_shape(job)) > _AXIS


def _first_shape(job: Job) -> Sequence[int]:
    first = tree.at(job.example.inputs, next(iter(job.example.axes)))
    return first.shape if isinstance(first, torch.Tensor) and not first.is_nested else ()


def _batch_dim(job: Job, example: Any, keywords: Mapping[str, Any]) -> int | list[int | None]:
    """Return the option that takes the first input's second axis for the batch, in each input that has one as long."""
    inputs = list(example) if type(example) in (tuple, list) else [example]
    inputs = list(example.values()) if isinstance(example, Mapping) else inputs
    axes = [_axis_of_length(each, _first_shape(job)[_AXIS]) for each in (*inputs, *keywords.values())]
    return _AXIS if set(axes) == {_AXIS} else axes


def _axis_of_length(value: Any, length: int) -> int | None:
    shape = next((tensor.shape for tensor in tree.tensors(value) if not tensor.is_nested), ())
    axes = [axis for axis, own in enumerate(shape) if own == length]
    return _AXIS if _AXIS in axes else next(iter(axes), None)


def _transposing(function: Callable[[int], Any]) -> Callable[[int], Any]:
    def transposed(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.transpose(0, _AXIS).contiguous() if tensor.dim() > _AXIS else tensor

    return lambda size: tree.substitute(function(size), torch.Tensor, transposed)


def _if_better(job: Job, before: Diagnosis) -> Report | None:
    """Return the job's report if it has no such finding, and the rules could look at as much as before.

    Two small sizes come first, since most models fail at once.
    """
    small = replace(job.batches, requested=SizeSet([2, 3]), epoch=None, runs=())
    for batches in (small, job.batches):
        diagnosis = diagnose(replace(job, batches=batches), prove_again=False)
        if diagnosis.lost or _unchecked(diagnosis) - _unchecked(before):
            return None
        if batches is small and not _has_rows_or_scalars(diagnosis):
            return None
        report = findings.build(diagnosis)
        if _at_most_sizes(report) or undecided_anywhere(report):
            return None
    return report


def _has_rows_or_scalars(diagnosis: Diagnosis) -> bool:
    """Whether some output's shape follows the batch, or each is a scalar, as a loss is."""
    traces = [cover.trace for cover in diagnosis.rounds[0].sweeps[0].covers if cover.real and not cover.raised]
    shapes = {tuple(value.shape for value in trace.results.values()) for trace in traces if trace.results}
    return len(shapes) > 1 or not any(shape for of_a_run in shapes for shape in of_a_run)


def _unchecked(diagnosis: Diagnosis) -> set[str]:
    return {entry for round_ in diagnosis.rounds for entry in round_.unchecked}


def _on_condition(finding: Finding) -> Finding:
    suggestion = finding.suggestion and f"if the batch is on axis 0, {finding.suggestion}"
    return replace(finding, suggestion=suggestion, changes=())


def _sentence(batch_dim: Any, doubted: list[Finding], other: Report) -> str:
    codes = " and ".join(dict.fromkeys(finding.code for finding in doubted))
    outcome = f"The model is free of {codes}" if other.findings else "The model is healthy"
    remedy = "give the inputs that shape" if batch_dim is None else f"pass batch_dim={batch_dim}"
    return (
        f"{outcome} if its batch is on axis {_AXIS}, as when time comes first. "
        f"If that is how it takes its data, {remedy} and edit nothing."
    )
