from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from fxguard.rules import Call, Edit, Fault, Role, Rule, Study, Value, Written, ops, tree
from fxguard.rules.writing import position

_TABLES = ops.MATRIX_PRODUCTS | {"outer", "cosine_similarity"}
_ALL_PAIRS = "Broadcasting pairs every sample with every other"
_MAYBE_ALL_PAIRS = "Broadcasting compares every prediction with every target"
_LOSSES = ("_loss", "entropy", "_with_logits")
_NEW_AXIS = ops.RESHAPES | {"unsqueeze", "unsqueeze_"}


class Broadcast(Rule):
    """Broadcasting lines the batch axis up with another axis, by accident.

    `(B, 1)` against `(B,)` gives `(B, B)`: right at batch 1 and silently wrong above it. A `(B, T, T)` mask against
    `(B, H, T, T)` scores meets the head axis: it raises, unless the batch equals the head count, where it is silently
    wrong.

    A deliberate pairwise table is not reported: one written with an explicit new axis, as in `a[:, None] - b`, or one
    that meets another `(B, B)` tensor from a matmul or `cdist`. With a new axis written out, the difference of a
    prediction and a target is a warning, and a product that is only summed is an error, as of losses and their weights.

    Not repaired, since either operand may be the one with the wrong shape.
    """

    code = "FXG305"
    name = "broadcast"

    def find(self, study: Study) -> Iterator[Fault]:
        verdicts: dict[Any, tuple[int, int, str] | None] = {}
        for call in study.calls(*ops.ELEMENTWISE, "scaled_dot_product_attention"):
            if call.key not in verdicts:
                verdicts[call.key] = _misalignment(study, call)
            verdict = verdicts[call.key]
            if verdict and verdict[0] < len(call.inputs) and verdict[1] < call.inputs[verdict[0]].rank:
                rows, failure = call.inputs[verdict[0]].shape[verdict[1]], call.run.failure
                sizes = call.where(lambda at: at(rows) > 1)
                caused = failure is not None and rows > 1 and call in failure.ancestors()
                yield Fault.at(
                    call,
                    sizes,
                    verdict[2],
                    detail=" against ".join(value.spell(call.run.size) for value in call.inputs[-2:]),
                    suggestion="give both the same rank, with squeeze(-1) on one or unsqueeze(1) on the other",
                    edits=[Edit(call, functools.partial(_with_equal_ranks, call, call.inputs[verdict[0]]))],
                    explains=[failure] if failure and caused and verdict[2] != _MAYBE_ALL_PAIRS else [],
                    warning=verdict[2] == _MAYBE_ALL_PAIRS,
                )


def _with_equal_ranks(call: Call, low: Value, written: Written) -> Written:
    """A column loses its last axis. Anything else is met by new axes after the batch."""
    high = max(call.inputs, key=lambda value: value.rank)
    is_column = high.shape[low.rank :] == (1,)
    changed, method = (high, ".squeeze(-1)") if is_column else (low, ".unsqueeze(1)" * (high.rank - low.rank))
    keyword = next((name for name, value in call.kwargs.items() if value is changed), "")
    index = -1 if keyword else position(call, changed)
    if call.name.startswith("__r"):  # as in `1 - x`
        index = 1 - index
    return written.with_operand(index, keyword, written.operand(index, keyword).then(method))


def _misalignment(study: Study, call: Call) -> tuple[int, int, str] | None:
    """The operand and axis that line up with the wrong axis of an operand of higher rank, and what comes of it."""
    pairs = itertools.permutations(call.inputs, 2)
    for high, low in [(call.inputs[0], call.inputs[-1])] if "attention" in call.name else pairs:
        rows = call.run.size
        column_and_row = rows > 1 and (high.shape, low.shape) == ((rows, 1), (rows,))
        if column_and_row and _is_only_size(study, call) and not _has_new_axis(high):
            return call.inputs.index(low), 0, _ALL_PAIRS
        if not high.rank > low.rank > 0 or True not in (low_varies := study.varying(call, low)):
            continue
        axis, high_varies = low_varies.index(True), study.varying(call, high)
        met = axis + high.rank - low.rank
        if high_varies[met] or not any(high_varies[d] and high.shape[d] == low.shape[axis] for d in range(met)):
            continue
        if high.shape[met] > 1:
            return (
                call.inputs.index(low),
                axis,
                f"The batch axis is broadcast against an axis of length {high.shape[met]}",
            )
        if (
            call.name.endswith("_loss")
            or _is_only_summed(call)
            or not (_has_new_axis(high) or _meets_a_table(study, call))
        ):
            return call.inputs.index(low), axis, _ALL_PAIRS
        if _is_an_error_term(call, high, low) and not _meets_a_table(study, call):
            return call.inputs.index(low), axis, _MAYBE_ALL_PAIRS
    return None


def _is_an_error_term(call: Call, high: Value, low: Value) -> bool:
    """Whether it is the difference of a prediction and a target: only one of the two comes from the weights."""
    is_difference = call.name.strip("_") in ("sub", "rsub", "subtract")
    return is_difference and low.rank == 1 and _is_learnt(high) != _is_learnt(low)


def _is_learnt(value: Value) -> bool:
    return any(operand.role is Role.PARAMETER for call in value.makers() for operand in call.inputs)


def _is_only_size(study: Study, call: Call) -> bool:
    """Whether an earlier fault stops every other size, so that no two sizes can be compared here."""
    return all(run.raised and call.key not in run.by_key for run in study.runs if run.size != call.run.size)


def _has_new_axis(value: Value) -> bool:
    """Whether the author added an axis to this tensor, with only shape-keeping steps since.

    A target that got its axis to match a prediction's has not given one to their loss.
    """
    source = value.source
    if source is None or not source.inputs:
        return False
    if source.name == "__getitem__" and any(item is None for _, item in tree.leaves(source.args[1])):
        return True
    if source.name in _NEW_AXIS and source.inputs[0].rank < value.rank:
        return True
    keeps_shape = source.name in ops.ELEMENTWISE or source.name.endswith(_LOSSES) or len(source.inputs) == 1
    alike = [operand for operand in source.inputs if operand.shape == value.shape]
    return keeps_shape and bool(alike) and all(map(_has_new_axis, alike))


def _is_only_summed(product: Call) -> bool:
    """The mean of a table of products is the product of two means, so no one would write it in that way."""
    if product.name.strip("_") not in ("mul", "rmul", "multiply") or not product.outputs:
        return False
    users = product.outputs[0].users
    return bool(users) and all(
        user.name in ("mean", "sum") and user.outputs[:1] and not user.outputs[0].rank for user in users
    )


def _meets_a_table(study: Study, call: Call) -> bool:
    for start in (call, *study.twins(call)):
        later = start.descendants()
        own = {start, *later}
        for user in later:
            if user.name in ("addmm", "addmm_", "baddbmm") and user.inputs[0].source in own:
                return True
            for value in user.inputs:
                source = value.source
                is_other_table = source and source not in own and sum(study.varying(user, value)) > 1
                if is_other_table and any(c.name in _TABLES for c in value.makers()):
                    return True
        if not start.run.raised:
            break
    return False
