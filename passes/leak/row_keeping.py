"""Tell from shapes alone that a model keeps its samples apart, which spares it the runs that would show that."""

from __future__ import annotations

import re

from fxguard.rules import Call, Role, Run, Study, Value, ops
from fxguard.rules.axes import batch_axes

#: Each treats the slices along its first axis alike and apart, if its input has at least this many axes.
_LAYERS = {
    **dict.fromkeys((*ops.ACTIVATIONS, *ops.RESHAPES, "flatten", "contiguous", "clone", "dropout", "embedding"), 1),
    **dict.fromkeys(("linear", "batch_norm", "group_norm"), 2),
    **dict.fromkeys(("interpolate", "dropout2d"), 3),
}
_WINDOWS = re.compile(r"(?:conv|conv_transpose|\w*pool)([123])d")


def keeps_samples_apart(study: Study, run: Run) -> bool:
    """Whether each call on the way to an output is one that cannot mix its rows."""
    sources = [value.source for _, value in run.outputs() if value.source]
    if any(value.source is None for _, value in run.outputs()):  # an array, or the work of unseen code
        return False
    return all(_keeps_rows(study, call) for call in run.reached_from(sources, backwards=True))


def _keeps_rows(study: Study, call: Call) -> bool:
    if len(call.outputs) != 1 or not _has_rows_first(study, call, call.outputs[0]):
        return False
    data = [value for value in call.inputs if value.role not in (Role.PARAMETER, Role.BUFFER)]
    if not data or not all(_has_rows_first(study, call, value) for value in data):
        return False
    if call.name in ops.ARITHMETIC:
        return all(value.rank == call.outputs[0].rank for value in data)
    if call.name == "cat":
        return call.given("dim", 0) not in (0, -data[0].rank)
    windows = _WINDOWS.match(call.name)
    least_rank = int(windows[1]) + 2 if windows else _LAYERS.get(call.name)
    return least_rank is not None and data == call.inputs[:1] and data[0].rank >= least_rank


def _has_rows_first(study: Study, call: Call, value: Value) -> bool:
    return batch_axes(study, call, value) == [(0, 1)]
