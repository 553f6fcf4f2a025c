"""Split the batch sizes into classes that take one path, prove each by a symbolic run, and check it by real ones."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ...contract.cover import Cover
from ...contract.points import BATCH_GRID, Points, union_of
from ...contract.records import Call, Case, Kind, Trace
from ...core.formula import BATCH, Dim, evaluate
from ...core.policy import Policy
from ...core.shortcuts import Declined
from ...record.own_backward import calls_on_weights_alone
from ...record.recorder import NeedsData
from ...record.value_sensitive import sensitivity
from ..entries import Entry, Inferred, NeedsRealRuns
from ..ledger import Known
from ..pattern import UNKNOWN
from ..runner import Runner
from .backward import examine_backward
from .size_class import SizeClass
from .strategy import AtStake, Strategy
from .values import examine_values

_MANY_CLASSES = "its sizes take too many paths, so that size-by-size runs are quicker"


def prove_from_shapes(runner: Runner, known: Known) -> Iterator[Entry]:
    """Cover every size above 1 with proofs, or none. If anything contradicts a proof, all are left to the probes."""
    if known.fails_for_some_rows_everywhere:
        yield Declined("every size fails already")
    elif any(cover.trace.needs_data for cover in known.covers):
        yield NeedsRealRuns("it does something that fake tensors must not or cannot")
    elif runner.example.lists:
        yield NeedsRealRuns("it takes a list of samples")
    elif not runner.example.can_be_symbolic:
        yield Declined("the shapes of its inputs do not follow from the batch size")
    elif BATCH_GRID in runner.unprovable:
        yield Declined(runner.unprovable[BATCH_GRID])
    else:
        try:
            yield from _prove(runner, known)
        except NeedsData as reason:
            yield NeedsRealRuns(str(reason))


def _prove(runner: Runner, known: Known) -> Iterator[Entry]:
    classes = _classes(runner, known)
    if classes is None:
        runner.unprovable[BATCH_GRID] = _MANY_CLASSES
        yield Declined(_MANY_CLASSES)
        return
    for size in _worth_running(runner, known, [each.cover for each in classes]):
        if cover := runner.try_run(Case(size)):  # if not, shapes speak for it, as for any size that is too large
            yield cover
    for examine in (examine_values, examine_backward):
        for size_class in classes:
            yield from examine(runner, known, size_class)
    for size_class in classes:
        yield from _hold_against_real_runs(runner, known, size_class)
    # A real run that raised in a kernel has not seen the kernels after it, so the proof speaks for its size as well.
    seen = union_of(cover.points for cover in known.covers if not _raised_in_a_kernel(cover))
    for size_class in classes:
        yield size_class.cover.speaking_for(size_class.proof.points - seen)


def _classes(runner: Runner, known: Known) -> list[SizeClass] | None:
    """Prove the example's path, and then that of the smallest size left. Returns None if there are too many paths."""
    several_rows = Points.of_sizes(known.sizes.above(1))
    left, classes = several_rows, list[SizeClass]()
    hint = Case(max(runner.example.size, 2))
    while True:
        # With its neighbours, which show whether the class holds one size alone.
        proof = runner.prove(hint, several_rows | Points.of_sizes(range(hint.size, hint.size + 3)))
        if hint not in proof.points:
            raise NeedsData(f"the guards of the run at batch {hint.size} exclude that size")
        classes.append(SizeClass(proof, runner.cover(proof.trace).speaking_for(proof.points & left)))
        left = (left - proof.points) & known.left
        if not left:
            return classes
        if _are_too_many(classes, runner.policy):
            if sensitivity(classes[0].cover).can_raise:
                raise NeedsData("it has many paths, and calls that can fail on their values")
            return None
        runner.clock.require()
        hint = left.first  # never a large one first: the code may loop over its rows


def _are_too_many(classes: list[SizeClass], policy: Policy) -> bool:
    if len(classes) <= policy.classes_always_tried:
        return False
    pinned = sum(len(each.on_its_path) == 1 for each in classes)
    # Each class has more calls than the last where the code loops over pieces of the batch.
    call_counts = {len(each.cover.trace.calls) for each in classes if not each.cover.symptom}
    is_costly = sum(each.cover.trace.cost for each in classes) > policy.classes_cost
    is_a_loop = max(pinned, len(call_counts)) > policy.classes_always_tried
    return is_a_loop or is_costly or len(classes) >= policy.most_classes


def _hold_against_real_runs(runner: Runner, known: Known, size_class: SizeClass) -> Iterator[Entry]:
    """Compare a proof with each run on its path. This guards every proof: it raises NeedsData if one disagrees."""
    symbolic, expected_to_fail = size_class.cover, known.hidden
    for real in known.covers:
        if real.size not in size_class.on_its_path or not real.case.is_plain:
            continue
        if real.case in expected_to_fail:
            agrees = real.symptom is not None
        else:
            agrees = _have_same_outcome(runner, symbolic, real)
        if not agrees:
            raise NeedsData(f"the run at batch {real.size} contradicts the shapes")
        if _made_other_calls(symbolic, real):
            yield Inferred(symbolic.points)


def _have_same_outcome(runner: Runner, symbolic: Cover, real: Cover) -> bool:
    """Whether both runs work or both fail. A failure that a kernel explains is no news: those are probed alone."""
    kernels, symptom = runner.kernels, real.symptom
    if symptom and symptom.call and kernels.of(symptom.call):
        return True
    calls = [call for call in real.trace.calls if call.is_kernel]
    if symptom and not symbolic.symptom and calls and symptom.kind is not Kind.NON_FINITE:
        uses = [(kernel, kernel.rows_in(call) or 1) for call in calls if (kernel := kernels.of(call)) and kernel.axes]
        return any(kernel.probe(rows).label not in (None, UNKNOWN) for kernel, rows in uses)
    return bool(symbolic.symptom) == bool(symptom)


def _made_other_calls(symbolic: Cover, real: Cover) -> bool:
    """Whether the real run made calls that the proof never saw, as where a library asks if it is being traced."""
    if symbolic.symptom or real.symptom or real.case != symbolic.case:
        return False
    of_the_optimizer = calls_on_weights_alone(real.trace)
    sites = {call.site for call in real.trace.calls if call not in of_the_optimizer}
    return not sites <= {call.site for call in symbolic.trace.calls}


def _raised_in_a_kernel(cover: Cover) -> bool:
    return bool(cover.symptom and cover.symptom.call and cover.symptom.call.is_kernel)


def _worth_running(runner: Runner, known: Known, classes: list[Cover]) -> Iterator[int]:
    """Yield the sizes to run for real: the first of each class, those with an inner axis of one, and cheap ones."""
    policy, largest = runner.policy, known.points.last
    yield from _named_sizes(runner, known)
    for cover in classes:
        if cover.points and (cover.symptom or len(classes) > 1) and runner.can_afford(cover.points.first):
            yield cover.sizes.first
    for cover in classes:
        for size in _with_a_length_of_one(cover.trace, cover.sizes.up_to(policy.optional_size).array()):
            if runner.can_afford(Case(size)) or size <= policy.small_batch:
                yield size
    spent = 0.0
    for size in policy.spot_sizes:
        spent += runner.cost_at(Case(size))
        if spent < policy.spot_cost and size in known.sizes and runner.can_afford(Case(size)):
            yield size
    if runner.can_afford(largest) and runner.cost_at(largest) < policy.largest_size_cost:
        yield largest.size


def _named_sizes(runner: Runner, known: Known) -> Iterator[int]:
    """Yield each size if there are only a few, such as an epoch's, since the caller will meet each of them."""
    policy, spent = runner.policy, 0.0
    if len(known.points) > policy.few_sizes or runner.program.is_meta:
        return
    for case in known.points:
        if spent < policy.few_sizes_cost and runner.bytes_at(case) <= policy.few_sizes_bytes:
            spent += runner.cost_at(case)
            yield case.size


def _with_a_length_of_one(trace: Trace, sizes: np.ndarray) -> list[int]:
    """Return, for each of the `telling_lengths` of a run, the first two of these sizes at which it is one or less."""
    found = set()
    if not len(sizes):
        return []
    for formula in telling_lengths(trace.calls):
        is_short = np.broadcast_to(evaluate(formula, {BATCH: sizes}) <= 1, sizes.shape)
        found.update(sizes[is_short][:2].tolist())
    return sorted(found)


def telling_lengths(calls: Sequence[Call]) -> list[Any]:
    """Return the formulas at whose values of one and below these calls may go wrong, with no shape to show it.

    They are the lengths that follow an axis, since `std` of one row is NaN, and one more than each such divisor.
    """
    lengths = [
        n.formula for call in calls for v in (*call.inputs, *call.outputs) for n in v.shape if isinstance(n, Dim)
    ]
    divisors = [call.args[-1] for call in calls if "div" in call.name and call.args]
    return list(dict.fromkeys((*lengths, *(abs(n.formula) + 1 for n in divisors if isinstance(n, Dim)))))


STRATEGY = Strategy("the proof from shapes", prove_from_shapes, AtStake.UNVERIFIED)
