"""The calls that treat the batch axis as another kind of axis, as far as shapes can tell."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fxguard.rules import Call, Edit, Role, Run, Study, Value, Written, ops
from fxguard.rules.axes import batch_axes, only_batch_axis

_RUNNING = ops.RUNNING_TOTALS | {"normalize"}
_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "einsum"})
WINDOWS = re.compile(r"(?:conv|conv_transpose|\w*pool)([123])d")
_LOOKUPS = ops.SLICES | {"index_select", "embedding"}
_CASTS = ops.CONVERSIONS | ops.RESHAPES_AS | {"float", "dropout", "contiguous"}
ATTENTION = "multi_head_attention_forward"
VIEWS = ops.RESHAPES | {"view_as", "reshape_as", "unflatten", "flatten"}
TILING = frozenset({"repeat", "tile"})


class Mistake(NamedTuple):
    message: str
    suggestion: str
    warning: bool = False  # it may well be meant
    is_never_meant: bool = False  # so it is worth a warning even where no output can show it
    edits: Sequence[Edit] = ()
    may_fit: bool = False  # it is right where the batch happens to equal another length


def mistakes(study: Study, run: Run) -> dict[Call, Mistake]:
    """The calls that mix samples whatever the order of their rows."""
    found = {call: mistake for call in run.calls if call.outputs and (mistake := _along_the_batch(study, call))}
    for call in _position_tables(study, run):
        suggestion = "index it by the axis of the positions, as in table[: x.size(1)]"
        edit = Edit(call, _by_position)
        found[call] = Mistake("A table of positions is indexed by the sample's row", suggestion, edits=[edit])
    return found


def _by_position(written: Written) -> Written:
    index = written.operand(1).text
    return written.with_operand(1, "", re.sub(r"(\.size\(|\.shape\[)0", r"\g<1>1", index))


def may_interleave(study: Study, call: Call) -> bool:
    """Whether the call can leave rows in an order that a later one mistakes. Only values can tell."""
    if not call.inputs or not call.outputs or call.name not in (*VIEWS, *TILING, "cat", *_LOOKUPS, "gather"):
        return False
    before, after = (only_batch_axis(study, call, value) for value in (call.inputs[0], call.outputs[0]))
    if before is None or after is None:
        return False
    if call.name in VIEWS:
        return ahead(call.inputs[0], before.dim) != ahead(call.outputs[0], after.dim)
    if call.name in (*TILING, "cat"):
        return after.per_sample > before.per_sample
    return before.per_sample > 1 and len(call.inputs) > 1


def ahead(value: Value, axis: int) -> int:
    """The product of the lengths before an axis."""
    return math.prod(value.shape[:axis])


def _along_the_batch(study: Study, call: Call) -> Mistake | None:
    name = call.name
    if name in (*ops.SOFTMAXES, "gumbel_softmax") and _is_batch(study, call, 0, _softmax_axis(call)):
        if _softmax_axis(call) in (-1, call.inputs[0].rank - 1):  # so there is no other axis to give it
            return Mistake(f"{name}() runs across the samples", "give its input a row for each sample")
        suggestion = "give it the axis of the classes"
        position = ops.PARAMETERS[name].index("dim") if name == "gumbel_softmax" else 1
        edits = _along_the_other_axis(call, _softmax_axis(call), position)
        return Mistake(f"{name}() runs across the samples", suggestion, edits=edits)
    if name in _RUNNING and _is_batch(study, call, 0, call.argument(1, "dim", 1)):
        suggestion = "give it another axis, unless that is meant"
        edits = _along_the_other_axis(call, call.argument(1, "dim", 1), 2 if name == "normalize" else 1)
        return Mistake(f"{name}() runs across the samples", suggestion, warning=True, edits=edits)
    if name == ATTENTION and _is_batch(study, call, 1, 0):
        return _time_first(study, call, "Attention")
    if name in ops.RECURRENT and call.inputs[0].rank == 3:
        is_batch_first = call.given("batch_first") is True
        return _time_first(study, call, "A recurrence") if _is_batch(study, call, 0, int(is_batch_first)) else None
    if (
        name.removesuffix("_cell") in ops.RECURRENT
        and not batch_axes(study, call, call.inputs[0])
        and _loops(study, call)
    ):
        suggestion = "loop over the axis of time, as in x.unbind(1)"
        return Mistake("A recurrence steps from sample to sample", suggestion, is_never_meant=True)
    if (name == "scaled_dot_product_attention" and _is_batch(study, call, 1, -2)) or _attends(study, call):
        suggestion = "give the queries, keys and values the shape (batch, heads, tokens, width)"
        return Mistake("Attention runs across the samples", suggestion)
    if windows := WINDOWS.match(name):
        axes = batch_axes(study, call, call.inputs[0])
        if len(axes) == 1 and axes[0].dim >= call.inputs[0].rank - int(windows[1]):
            return Mistake(f"{name}() slides across the samples", "permute the batch to axis 0")
    return None


def _along_the_other_axis(call: Call, axis: object, position: int) -> list[Edit]:
    """Return the edits for rows of features. With more axes, as in images, only the author knows which one is meant."""
    if call.inputs[0].rank != 2 or axis not in (0, -2):
        return []
    return [
        Edit(call, lambda written: written.with_operand(position, "dim", -1)),
        Edit(Edit.LAYER, lambda written: written.with_operand(0, "dim", -1)),
    ]


def _time_first(study: Study, call: Call, what: str) -> Mistake:
    def turned(written: Written) -> Written:
        return written.with_operand(-1, "batch_first", not study.module(call.site.module).batch_first)

    suggestion = "change the layer's batch_first"
    edit = Edit(Edit.LAYER, turned)
    return Mistake(f"{what} takes the batch for a sequence", suggestion, is_never_meant=True, edits=[edit])


def _is_batch(study: Study, call: Call, position: int, axis: object) -> bool:
    """Whether that axis of the call's tensor at this position is its one batch axis."""
    if position >= len(call.inputs) or not isinstance(axis, int) or not call.inputs[position].rank:
        return False
    found = only_batch_axis(study, call, call.inputs[position])
    return found is not None and found.dim == axis % call.inputs[position].rank


def _softmax_axis(call: Call) -> object:
    if call.name == "gumbel_softmax":
        return call.given("dim", -1)
    implicit = 0 if call.inputs[0].rank in (0, 1, 3) else 1
    dim = call.argument(1, "dim")
    return implicit if dim is None else dim


def _loops(study: Study, call: Call) -> bool:
    """Whether this is the second turn of a loop that does not come to one at batch 1."""
    alone = [run for run in study.runs if run.size == 1 and not run.raised]
    return call.occurrence > 0 and all(call.key not in run.by_key for run in alone)


def _attends(study: Study, call: Call) -> bool:
    """Attention that is written out. One table of pairs may be meant, but not one for each token or head."""
    if call.name not in _PRODUCTS:
        return False
    source = call.inputs[0].source
    while source is not None and source.name in _CASTS:
        source = source.inputs[0].source
    if source is None or source.name != "softmax":
        return False
    table = source.inputs[0]
    axes = batch_axes(study, source, table)
    return axes == [(table.rank - 2, 1), (table.rank - 1, 1)] and ahead(table, table.rank - 2) > 1


def _position_tables(study: Study, run: Run) -> Iterator[Call]:
    """Calls that give each row numbers of its own, which no input went into."""
    from_inputs: set[Value] = set()
    row_numbers: set[Value] = set()
    for call in run.calls:
        used = [] if call.name.startswith("new_") or call.name.endswith("_like") else call.inputs
        used = used[:1] if call.name in _CASTS else used
        if any(value.role is Role.INPUT or value in from_inputs for value in used):
            from_inputs.update(call.inputs[:1] if call.name == "__setitem__" else call.outputs)
        elif len(call.outputs) != 1:
            continue
        elif call.name == "arange" and only_batch_axis(study, call, call.outputs[0]):
            row_numbers.add(call.outputs[0])
        elif call.name in (*_LOOKUPS, "sin", "cos") and call.outputs[0].dtype.is_floating_point:
            is_slice = len(used) == 1 and call.name in _LOOKUPS and not batch_axes(study, call, used[0])
            is_slice = is_slice and not _may_be_drawn(study, call)
            if (is_slice or row_numbers.intersection(used)) and only_batch_axis(study, call, call.outputs[0]):
                yield call
        elif row_numbers.intersection(used):
            row_numbers.update(call.outputs)


def _may_be_drawn(study: Study, lookup: Call) -> bool:
    """Whether Python's or numpy's generator may have chosen the rows, as it has not for `table[:B]`."""
    subscript = lookup.args[1] if lookup.name == "__getitem__" else None
    first = subscript[0] if isinstance(subscript, tuple) and subscript else subscript
    is_from_the_start = isinstance(first, slice) and not first.start
    return not is_from_the_start and any(run.trace.drew_in_python for run in study.runs)
