"""Run other data at a small size: other choices of the example's rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from ...contract.cover import Cover
from ...contract.records import Case, Kind, Value
from ...core import tree
from ...inputs.loader.data import Data
from ...record.repeats import refuses_repeats
from ...sizes import SizeSet
from ..ledger import Ledger, label
from .chance import sizes_that_chance_fails


def vary_rows(ledger: Ledger, data: Data | None) -> bool:
    """Fill a batch with each row of the example, and then with one row of one kind among rows of another.

    Returns whether every size fails for some choice of rows. Such a choice can recur at any size, unless a loader's
    own data shows that it is too unlikely in a large batch.
    """
    example, policy = ledger.example, ledger.policy
    if example.size < 2 or not example.regular or not example.mixes_rows:
        return False
    if not ledger.reference.real or not _rows_may_matter(ledger):
        return False
    ledger.other_data = "other choices of rows"
    can_shrink = example.size > policy.small_batch and not ledger.run(policy.small_batch).symptom
    size = policy.small_batch if can_shrink else example.size
    baseline = ledger.run(size)
    kinds: dict[Hashable, int] = {}  # a row for each behaviour

    def batch_of(rows: Sequence[int]) -> Case:
        """A row that recurs is a variant, since the model's own data has no repeats."""
        seen = Counter[int]()
        numbers = []
        for row in rows:
            numbers.append(row + example.size * seen[row])
            seen[row] += 1
        return Case(size, tuple(numbers))

    def cases() -> Iterator[Case]:
        for row in range(example.size):
            yield batch_of([row] * size)
        for one, rest in itertools.permutations(list(kinds.values())[: policy.kinds_of_row], 2):
            yield batch_of([one] + [rest] * (size - 1))

    tried: dict[Hashable, Cover] = {}  # a run for each behaviour
    for cover in ledger.runner.explore(cases(), policy.varied_rows_cost):
        if refuses_repeats(example, cover.trace) or _is_only_too_uniform(ledger, cover):
            continue
        rows, behaviour = {row % example.size for row in cover.case.rows or ()}, _behaviour(cover)
        tried.setdefault(behaviour, cover)
        if len(rows) == 1:
            kinds.setdefault(behaviour, min(rows))
    works = [not cover.symptom for cover in tried.values()]
    rows_are_to_blame = not all(works) and (not baseline.symptom or any(works))
    sizes = ledger.sizes if rows_are_to_blame else None
    if data and not all(works):  # the example's few rows may all be of one kind
        sizes = sizes_that_chance_fails(ledger, data, size)
    ledger.other_data = ""
    for cover in tried.values():
        is_too_unlikely = cover.symptom and sizes == SizeSet()
        if not is_too_unlikely:
            ledger.enter(cover, (), fails_at=sizes)
    return sizes == ledger.sizes


def _is_only_too_uniform(ledger: Ledger, cover: Cover) -> bool:
    """Whether a statistic of floats failed on rows that are nearly equal. Labels can all be alike; features are not."""
    failure = cover.failure
    if failure is None or failure.call is None:
        return False
    if failure.kind is not Kind.NON_FINITE and not failure.call.can_fail_on_values:
        return False
    operands = [value for call in failure.ancestors() for value in call.inputs]
    labels = _whole_number_inputs(ledger)
    if any(value.selected or value.name in labels or not _is_continuous(value) for value in operands):
        return False
    if failure.call.key not in ledger.reference.by_key:
        return False  # the data has sent the code another way
    row = (cover.case.rows or (0,))[-1] % ledger.example.size
    return bool(ledger.runner.run(Case(1)).symptom) or not ledger.runner.run(Case(1, (row,))).symptom


def _is_continuous(value: Value) -> bool:
    """Whole numbers that the code makes from nothing, as `arange` does, are no labels."""
    return value.dtype.is_floating_point or value.dtype.is_complex or bool(value.source and not value.source.inputs)


def _whole_number_inputs(ledger: Ledger) -> set[str]:
    """Their names."""
    inputs = [(path, leaf) for path, leaf in tree.leaves(ledger.example.inputs) if isinstance(leaf, torch.Tensor)]
    whole = (p for p, t in inputs if not t.is_meta and (not t.is_floating_point() or torch.equal(t, t.round())))
    return set(map(tree.input_name, whole))


def _rows_may_matter(ledger: Ledger) -> bool:
    reference = ledger.reference
    has_whole_numbers = bool(_whole_number_inputs(ledger))
    has_masks = any(value.dtype == torch.bool for call in reference.calls for value in call.outputs)
    is_small = reference.bytes < ledger.policy.varied_rows_bytes
    return bool(reference.reads) or ((has_whole_numbers or has_masks) and is_small)


def _behaviour(cover: Cover) -> Any:
    """What the data made the model do."""
    trace = cover.trace
    choices = tuple((c.result is True, *(min(v.shape[0], 2) for v in c.outputs if v.rank)) for c in trace.reads)
    widths = tuple(value.shape[1:] for value in trace.results.values())
    return label(cover), choices, widths, tuple(type(leaf) for _, leaf in tree.leaves(trace.output))
