"""The source edits of the `empty-selection` rule."""

from __future__ import annotations

import functools

from fxguard.rules import Call, Edit, Failure, Repair, Study, Value, Written
from fxguard.rules.arguments import requested_shape
from fxguard.rules.writing import instances, one_for_all, position

from .repairs import EmptyView

_FOR_A_LOSS = "if zero is the right value for no rows, write {}"


def for_no_rows(study: Study, failure: Failure, repair: Repair | None, is_division: bool) -> list[Edit]:
    call = failure.call
    if call is None:
        return []
    if isinstance(repair, EmptyView):
        return [Edit(call, functools.partial(_without_the_rows, study, call), is_fix=True)]
    if is_division:
        return [Edit(call, functools.partial(_with_a_count_of_one, call), _FOR_A_LOSS)]
    if call.name == "mean" and call.outputs and not call.outputs[0].rank:
        return [Edit(call, _as_a_sum, _FOR_A_LOSS)]
    empty = next((value for value in call.inputs if value.is_empty), None)
    return [Edit(call, lambda written: _emptiness(written.operand(position(call, empty))), "skip this when {}")]


def with_clamped_count(written: Written) -> Written:
    return written.with_operand(1, "other", written.operand(1, "other").then(".clamp(min=1)"))


def _with_a_count_of_one(call: Call, written: Written) -> Written:
    if isinstance(call.argument(1, "other"), Value):
        return with_clamped_count(written)
    return written.with_operand(1, "other", f"max({written.operand(1, 'other')}, 1)")


def _as_a_sum(written: Written) -> str:
    rows = written.operand(0, "input")
    return f"{rows.then('.sum()')} / max({rows.then('.numel()')}, 1)"


def _emptiness(tensor: Written) -> str:
    return f"{tensor.then('.numel()')} == 0"


def _without_the_rows(study: Study, call: Call, written: Written) -> Written:
    """`x.view(len(x), -1)` as `x.flatten(1)`, which has no need to divide by the number of rows."""
    method = one_for_all([_methods(each) for _, each in instances(study, call)], str)
    if "unflatten" in method:
        count = len(requested_shape(call.args[1:], call.kwargs))
        method = method.format(", ".join(str(_length(written, axis)) for axis in range(1, count)))
    return written.operand(0, "input").then(method)


def _methods(call: Call) -> list[str]:
    """The ways to write this view without its first length."""
    x, wanted = call.inputs[0], requested_shape(call.args[1:], call.kwargs)
    if not x.rank or len(wanted) < 2 or wanted[0] != x.shape[0] or -1 not in wanted:
        raise LookupError("the view does not keep the first axis, so write out the length that -1 stands for")
    if x.rank == 1:
        return [".unsqueeze(1)" * (len(wanted) - 1)]
    if len(wanted) == 2:
        return [".flatten(1)"]
    return [".unflatten(1, ({}))", ".flatten(1).unflatten(1, ({}))"][x.rank > 2 :]


def _length(written: Written, axis: int) -> Written:
    """Of `view(a, b)` or `view((a, b))`."""
    try:
        return written.operand(axis + 1)
    except LookupError:
        return written.operand(1, "shape").item(axis)
