"""Run other data at a small size: batches that are filled with chosen rows of the example.

A model that selects rows by their labels may fail where all rows are of one class, whatever the batch size.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import torch

from ...contract.cover import Cover
from ...contract.records import Case
from ...core import tree
from ...core.shortcuts import Declined
from ..entries import Entry
from ..ledger import Known, label
from ..runner import Runner
from .chance import sizes_that_chance_fails
from .excuses import excuse_for_chosen_rows, whole_number_inputs
from .strategy import Strategy


def vary_rows(runner: Runner, known: Known) -> Iterator[Entry]:
    """Find the choices of rows that fail.

    Such a choice can recur at any size, unless a loader's own data shows that it is too unlikely in a large batch.
    """
    if declined := _why_rows_cannot_matter(runner):
        yield declined
        return
    small = runner.policy.small_batch
    baseline = runner.run(Case(min(runner.example.size, small)))
    yield baseline
    if baseline.symptom:
        baseline = runner.run(Case(runner.example.size))
        yield baseline
    tried = _one_run_for_each_behaviour(runner, baseline.size)
    failing = [cover for cover in tried if cover.symptom]
    rows_are_to_blame = failing and (not baseline.symptom or len(failing) < len(tried))
    points = known.points if rows_are_to_blame else None
    if known.data and failing:  # the example's few rows may all be of one kind
        points = sizes_that_chance_fails(runner, known, known.data, baseline.size)
    for cover in tried:
        is_too_unlikely = cover.symptom and points is not None and not points
        if not is_too_unlikely:
            yield cover.failing_at(points or known.points.none)


def _why_rows_cannot_matter(runner: Runner) -> Declined | None:
    example, reference = runner.example, runner.reference
    if example.size < 2 or not example.regular or not example.mixes_rows:
        return Declined("the example has no rows that can be rearranged")
    if not reference.real:
        return Declined("the model has no values")
    if reference.reads:
        return None
    has_masks = any(value.dtype == torch.bool for call in reference.calls for value in call.outputs)
    if not has_masks and not whole_number_inputs(example):
        return Declined("the model reads no data, and has neither labels nor masks")
    if reference.bytes >= runner.policy.varied_rows_bytes:
        return Declined("the model is large, and is not seen to read its data")
    return None


def _one_run_for_each_behaviour(runner: Runner, size: int) -> list[Cover]:
    """Fill a batch with each row of the example, and then with one row of one kind among rows of another."""
    count, policy = runner.example.size, runner.policy
    kinds: dict[Hashable, int] = {}  # a row for each behaviour, from the batches of one row

    def cases() -> Iterator[Case]:
        for row in range(count):
            yield _batch_of([row] * size, count)
        for one, rest in itertools.permutations(list(kinds.values())[: policy.kinds_of_row], 2):
            yield _batch_of([one] + [rest] * (size - 1), count)

    tried: dict[Hashable, Cover] = {}
    for cover in runner.explore(cases(), policy.varied_rows_cost):
        if excuse_for_chosen_rows(runner, cover):
            continue
        rows, behaviour = {row % count for row in cover.case.rows or ()}, _behaviour(cover)
        tried.setdefault(behaviour, cover)
        if len(rows) == 1:
            kinds.setdefault(behaviour, min(rows))
    return list(tried.values())


def _batch_of(rows: Sequence[int], example_size: int) -> Case:
    """Return the case with these rows. A row that recurs becomes a variant, since real data has no repeats."""
    seen, numbers = Counter[int](), []
    for row in rows:
        numbers.append(row + example_size * seen[row])
        seen[row] += 1
    return Case(len(rows), tuple(numbers))


def _behaviour(cover: Cover) -> tuple[object, ...]:
    """Return what the data made the model do: its outcome, its branches, and whether each selection was short."""
    trace = cover.trace
    choices = tuple((c.result is True, *(min(v.shape[0], 2) for v in c.outputs if v.rank)) for c in trace.reads)
    widths = tuple(value.shape[1:] for value in trace.results.values())
    return label(cover), choices, widths, tuple(type(leaf) for _, leaf in tree.leaves(trace.output))


STRATEGY = Strategy("other choices of rows", vary_rows)
