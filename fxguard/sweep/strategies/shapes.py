"""Split the sizes into classes that take the same path, with one symbolic run for each, and check them for real."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ...contract.cover import Cover
from ...contract.records import Call, Kind, Trace
from ...core.formula import BATCH, Dim, evaluate
from ...isolate.machine import OutOfMemory
from ...record.recorder import NeedsData
from ...record.value_sensitive import sensitivity
from ...sizes import union
from ..ledger import Ledger
from ..pattern import UNKNOWN
from .backward import examine_backward
from .values import examine_values


def cover_symbolically(ledger: Ledger) -> bool:
    """Returns False if there are too many classes. Raises NeedsData if only real runs can be trusted."""
    classes = _classes(ledger)
    if classes is None:
        return False
    for size in _worth_running(ledger, classes):
        with contextlib.suppress(OutOfMemory):  # the shapes speak for it, as for any size that is too large to run
            ledger.run(size)
    hidden = [failure for symbolic in classes for failure in examine_values(ledger, symbolic)]
    hidden += [failure for symbolic in classes for failure in examine_backward(ledger, symbolic)]
    expected = union(failure.sizes for failure in hidden)
    for symbolic in classes:
        for real in ledger.covers:
            if real.size not in symbolic.trace.valid_for or real.case.rows:
                continue
            if not (real.symptom if real.size in expected else _agree(ledger, symbolic, real)):
                raise NeedsData(f"the run at batch {real.size} contradicts the shapes")
            if _part_ways(symbolic, real):
                ledger.inferred |= symbolic.sizes
    ledger.hidden += hidden
    # A real run that raised in a kernel has not seen the kernels after it.
    seen = union(c.sizes for c in ledger.covers if not (c.symptom and c.symptom.call and c.symptom.call.is_kernel))
    for symbolic in classes:
        ledger.enter(symbolic, symbolic.trace.valid_for - seen)
    return True


def _classes(ledger: Ledger) -> list[Cover] | None:
    left, classes = ledger.sizes.above(1), list[Cover]()
    hint = max(ledger.example.size, 2)
    while hint:
        # With its neighbours, which show whether the class holds one size alone.
        cover = ledger.runner.run_symbolic(hint, ledger.sizes.above(1) | range(hint, hint + 3))
        if hint not in cover.trace.valid_for:
            raise NeedsData(f"the guards of the run at batch {hint} exclude that size")
        classes.append(replace(cover, sizes=cover.trace.valid_for & left))
        left = (left - cover.trace.valid_for) & ledger.left()
        if left and _are_too_many(ledger, classes):
            if sensitivity(classes[0]).can_raise:
                raise NeedsData("it has many paths, and calls that can fail on their values")
            return None
        if left:
            ledger.clock.require()
        hint = left.first  # never a large one first: the code may loop over its rows
    return classes


def _are_too_many(ledger: Ledger, classes: list[Cover]) -> bool:
    policy = ledger.policy
    if len(classes) <= policy.classes_always_tried:
        return False
    pinned = sum(len(cover.trace.valid_for) == 1 for cover in classes)
    # Each class is longer than the last where the code loops over pieces of the batch.
    lengths = {len(cover.trace.calls) for cover in classes if not cover.symptom}
    is_costly = sum(cover.trace.cost for cover in classes) > policy.classes_cost
    return max(pinned, len(lengths)) > policy.classes_always_tried or is_costly or len(classes) >= policy.most_classes


def _agree(ledger: Ledger, symbolic: Cover, real: Cover) -> bool:
    kernels, symptom = ledger.runner.kernels, real.symptom
    if symptom and symptom.call and kernels.of(symptom.call):
        return True  # kernels are probed apart
    calls = [call for call in real.trace.calls if call.is_kernel]
    if symptom and not symbolic.symptom and calls and symptom.kind is not Kind.NON_FINITE:
        uses = [(kernel, kernel.rows_in(call) or 1) for call in calls if (kernel := kernels.of(call)) and kernel.axes]
        return any(kernel.probe(rows).label not in (None, UNKNOWN) for kernel, rows in uses)
    return bool(symbolic.symptom) == bool(symptom)


def _part_ways(symbolic: Cover, real: Cover) -> bool:
    """Whether the real run made calls that the proof never saw, as where a library asks if it is being traced."""
    if symbolic.symptom or real.symptom or real.case != symbolic.case:
        return False
    return not {call.site for call in real.trace.calls} <= {call.site for call in symbolic.trace.calls}


def _worth_running(ledger: Ledger, classes: list[Cover]) -> Iterator[int]:
    """Sizes to run for real: the first of each class, those with an inner axis of one, and a few cheap ones."""
    runner, policy = ledger.runner, ledger.policy
    yield from _named_sizes(ledger)
    for cover in classes:
        if cover.sizes and (cover.symptom or len(classes) > 1) and runner.can_afford(cover.sizes.first):
            yield cover.sizes.first
    for cover in classes:
        for size in _with_a_length_of_one(cover.trace, cover.sizes.up_to(policy.optional_size).array()):
            if runner.can_afford(size) or size <= policy.small_batch:
                yield size
    spent = 0.0
    for size in policy.spot_sizes:
        spent += runner.cost_at(size)
        if spent < policy.spot_cost and size in ledger.sizes and runner.can_afford(size):
            yield size
    if runner.can_afford(ledger.sizes.last) and runner.cost_at(ledger.sizes.last) < policy.largest_size_cost:
        yield ledger.sizes.last


def _named_sizes(ledger: Ledger) -> Iterator[int]:
    """A caller who names a few sizes, such as an epoch's, will meet each of them."""
    runner, policy, spent = ledger.runner, ledger.policy, 0.0
    if len(ledger.sizes) > policy.few_sizes or ledger.program.is_meta:
        return
    for size in ledger.sizes:
        if spent < policy.few_sizes_cost and runner.bytes_at(size) <= policy.few_sizes_bytes:
            spent += runner.cost_at(size)
            yield size


def _with_a_length_of_one(trace: Trace, sizes: np.ndarray) -> list[int]:
    """For each length that follows the batch, the first two sizes at which it is one or none; or a divisor, zero."""
    found = set()
    if not len(sizes):
        return []
    for formula in telling_lengths(trace.calls):
        is_short = np.broadcast_to(evaluate(formula, {BATCH: sizes}) <= 1, sizes.shape)
        found.update(sizes[is_short][:2].tolist())
    return sorted(found)


def telling_lengths(calls: Sequence[Call]) -> list[Any]:
    """Formulas at whose values of one and below these calls may go wrong, with nothing in the shapes to show it."""
    lengths = [
        n.formula for call in calls for v in (*call.inputs, *call.outputs) for n in v.shape if isinstance(n, Dim)
    ]
    divisors = [call.args[-1] for call in calls if "div" in call.name and call.args]
    return list(dict.fromkeys((*lengths, *(abs(n.formula) + 1 for n in divisors if isinstance(n, Dim)))))
