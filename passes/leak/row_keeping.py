"""Tell from shapes alone that a model keeps its samples apart, which spares it the runs that would show that."""

from __future__ import annotations

from fxguard.rules import Call, Role, Run, Study, Value, ops
from fxguard.rules.axes import batch_axes

from .suspects import ATTENTION, VIEWS, WINDOWS, ahead

#: They keep each element with its sample, wherever the batch axis is.
_ANYWHERE = ops.ACTIVATIONS | {
    "permute",
    "transpose",
    "unsqueeze",
    "squeeze",
    "contiguous",
    "clone",
    "dropout",
    "float",
}
#: Each treats the slices along its first axis alike and apart, if its input has at least this many axes.
_LAYERS = {"batch_norm": 2, "group_norm": 2, "embedding": 1, "interpolate": 3, "dropout2d": 4}
_FOR_EACH_MATRIX = frozenset({"matmul", "__matmul__", "bmm", "scaled_dot_product_attention"})


def keeps_samples_apart(study: Study, run: Run) -> bool:
    """Whether each call on the way to an output is one that cannot mix its rows, given where those lie."""
    sources = [value.source for _, value in run.outputs() if value.source]
    if len(sources) < len(run.trace.results):  # an array, or the work of unseen code
        return False
    return all(_keeps_rows(study, call) for call in run.reached_from(sources, backwards=True))


def _keeps_rows(study: Study, call: Call) -> bool:
    operands = [value for value in call.inputs if value.role not in (Role.PARAMETER, Role.BUFFER)]
    if not call.outputs or call.is_kernel:
        return False
    axes = {value: batch_axes(study, call, value) for value in (*operands, *call.outputs)}
    if not any(axes.values()):  # it works on weights, unless no other run has the same call to compare with
        return not any(value.role is Role.INPUT or _has_rows(study, value) for value in operands)
    if not all(
        len(found) == 1 and found[0].per_sample == 1
        for value, found in axes.items()
        if found or value in call.outputs[:1]
    ):
        return False
    rows = {value: found[0].dim for value, found in axes.items() if found}
    data = [value for value in operands if value in rows]
    return _cannot_mix(call, data, rows) if data else call.name == "expand"


def _has_rows(study: Study, value: Value) -> bool:
    return value.source is not None and bool(batch_axes(study, value.source, value))


def _cannot_mix(call: Call, data: list[Value], rows: dict[Value, int]) -> bool:
    """`data` are the operands with a batch axis, and `rows` says where that is in them and in the results."""
    name, x, result = call.name, data[0], call.outputs[0]
    are_aligned = all((value.rank, rows[value]) == (result.rank, rows[result]) for value in data)
    if name in ops.ARITHMETIC or name == "cat":
        return are_aligned
    if name in _FOR_EACH_MATRIX:
        return are_aligned and rows[x] < x.rank - 2
    if name == ATTENTION:
        return are_aligned and rows[x] == 1 and data == call.inputs[:3]
    if data != call.inputs[:1]:
        return False
    if name in VIEWS:
        return ahead(x, rows[x]) == ahead(result, rows[result])
    if name == "linear":
        return rows[x] < x.rank - 1
    if name == "layer_norm":
        return rows[x] < x.rank - len(call.given("normalized_shape"))
    if name in ("__getitem__", "mean"):
        return len(call.inputs) == 1 and rows[x] == rows[result] == 0 and (name == "mean" or _takes_every_row(call))
    windows = WINDOWS.match(name)
    least_rank = int(windows[1]) + 2 if windows else _LAYERS.get(name)
    return name in _ANYWHERE or (least_rank is not None and rows[x] == 0 and x.rank >= least_rank)


def _takes_every_row(lookup: Call) -> bool:
    index = lookup.args[1]
    first = index[0] if isinstance(index, tuple) and index else index
    return first is Ellipsis or (isinstance(first, slice) and first.start is first.stop is first.step is None)
