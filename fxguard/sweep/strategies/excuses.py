"""Take back the failures that fxguard's own batches have caused, and that the job's batches would not.

Our batches repeat rows, stand in for a loader's real ones, and each meets a fresh model. Every such excuse is here,
and each gives its reason.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from ...contract.cover import Cover
from ...contract.records import Case, Kind, Value
from ...core import tree
from ...core.progress import decisions
from ...core.shortcuts import Declined
from ...inputs.example import Example
from ...record.repeats import refuses_repeats
from ...steps.stepper import Stepper
from ..entries import Entry, Excuse, Unknown
from ..ledger import Known, label
from ..runner import Runner
from .strategy import Strategy

_REPEATS = "the model refuses repeated rows"


def excuse_our_own_batches(runner: Runner, known: Known) -> Iterator[Entry]:
    """Look at each failure so far, and excuse it at the sizes where the job would not meet it."""
    if not any(cover.symptom for cover in known.covers):
        yield Declined("no run has failed")
        return
    yield from _for_repeated_rows(runner, known)
    if known.batches.replicas == 1:  # a replica gets no batch whole, and keeps nothing for the next step
        yield from _for_sizes_of_one_batch(runner, known)
        yield from _for_sizes_that_never_come_first(runner, known)


def excuse_for_chosen_rows(runner: Runner, cover: Cover) -> str:
    """Return why the failure of a batch of chosen rows does not count, or nothing if it does.

    The strategy of rows asks this before it yields a run, since what it tries next depends on the answer.
    """
    reason = ""
    if refuses_repeats(runner.example, cover.trace):
        reason = _REPEATS
    elif _is_only_too_uniform(runner, cover):
        reason = "a statistic fails on rows that are nearly equal, which real features never are"
    if reason:
        decisions.debug("the rows %s are excused, since %s", cover.case.rows, reason)
    return reason


def _for_repeated_rows(runner: Runner, known: Known) -> Iterator[Entry]:
    """Excuse a model that insists that its rows differ. What it does on such a batch is then unknown."""
    for cover in known.covers:
        if cover.points and refuses_repeats(runner.example, cover.trace):
            yield Excuse(cover.trace, cover.points, _REPEATS)
            yield Unknown(cover.points, f"{_REPEATS}: pass a function that makes an example of any size")


def _for_sizes_of_one_batch(runner: Runner, known: Known) -> Iterator[Entry]:
    """Excuse a size that the loader yields just once, always with the same samples, if that very batch works."""
    data = known.data
    if data is None or not data.order.is_sequential or known.sizes != data.order.sizes:
        return
    for cover in known.covers:
        is_once = [count for size, count in data.order.runs if size == cover.size] == [1]
        if not is_once or not cover.case.is_plain or not cover.real or not cover.failing:
            continue
        batch = next((tuple(pick.batch) for pick in data.picks if len(pick.batch) == cover.size), None)
        own = runner.real.get(Case(cover.size, samples=batch)) if batch else None
        if own and not runner.cover(own).symptom:
            yield Excuse(cover.trace, known.point_of(cover), "the loader's only batch of this size works")


def _for_sizes_that_never_come_first(runner: Runner, known: Known) -> Iterator[Entry]:
    """Excuse a short batch that works after a full one.

    A layer that sets itself up from its first batch may fail on one row, and a job never starts with its last batch.
    """
    runs = known.batches.runs
    if not runs or not runner.reference.changed_state:
        return
    first = runs[0][0]
    for size in {size for size, _ in runs} - {first}:
        failing = [cover for cover in known.covers if cover.real and size in cover.failing.sizes]
        if not failing or not (runner.can_run(Case(first)) and runner.can_run(Case(size))):
            continue
        for cover in failing:
            if cover.symptom and cover.symptom.kind is Kind.LOADER:
                continue
            case = cover.case if cover.size == size else Case(size)
            later = runner.trial(replace(case, before=(first,)))
            if not later.symptom:
                yield Excuse(cover.trace, known.at([size]), f"it works after a batch of {first}")
            elif doubt := _doubt_about_any_second_step(runner, later, first):
                yield Excuse(cover.trace, known.at([size]), doubt)
                yield Unknown(known.at([size]), doubt)


def _doubt_about_any_second_step(runner: Runner, later: Cover, first: int) -> str:
    """Return the doubt about a short batch's failure, if a full batch fails in the same way as the second step."""
    doubt = doubt_about_a_later_step(runner, later)
    return doubt if doubt and label(runner.trial(Case(first, before=(first,)))) == label(later) else ""


def doubt_about_a_later_step(runner: Runner, cover: Cover) -> str:
    """Return why the failure of a later step may come from the parts of a job that runs leave out, or nothing."""
    subject, symptom = runner.program.model, cover.symptom
    if not isinstance(subject, Stepper) or symptom is None:
        return ""
    steps, state = len(cover.case.before), runner.reference.changed_state
    excuse = subject.step.excuse(subject.model, runner.program.training, symptom, steps, state)
    return excuse and f"a later step fails at {symptom.location} ({symptom.message}), but {excuse}"


def _is_only_too_uniform(runner: Runner, cover: Cover) -> bool:
    """Whether a statistic of floats failed on rows that are nearly equal. Labels can all be alike; features are not."""
    failure = cover.failure
    if failure is None or failure.call is None:
        return False
    if failure.kind is not Kind.NON_FINITE and not failure.call.can_fail_on_values:
        return False
    operands = [value for call in failure.ancestors() for value in call.inputs]
    labels = whole_number_inputs(runner.example)
    if any(value.selected or value.name in labels or not _is_continuous(value) for value in operands):
        return False
    if failure.call.key not in runner.reference.by_key:
        return False  # the data has sent the code another way
    row = (cover.case.rows or (0,))[-1] % runner.example.size
    return bool(runner.run(Case(1)).symptom) or not runner.run(Case(1, (row,))).symptom


def _is_continuous(value: Value) -> bool:
    """Whether a tensor cannot hold labels: it has floats, or the code made it from nothing, as `arange` does."""
    return value.dtype.is_floating_point or value.dtype.is_complex or bool(value.source and not value.source.inputs)


def whole_number_inputs(example: Example) -> set[str]:
    """Return the names of the inputs that hold only whole numbers, and so may be labels."""
    inputs = [(path, leaf) for path, leaf in tree.leaves(example.inputs) if isinstance(leaf, torch.Tensor)]
    whole = (p for p, t in inputs if not t.is_meta and (not t.is_floating_point() or torch.equal(t, t.round())))
    return set(map(tree.input_name, whole))


STRATEGY = Strategy("trying failures again as the job would meet them", excuse_our_own_batches)
