"""Find a division by the count of a mask. The mask is multiplied with, so there is no selection to force."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fxguard.rules import Call, Role, Study, Value, ops

_DIVISIONS = ("div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__")
_COUNTS = frozenset({"sum", "count_nonzero"})
_RETYPING = frozenset({
    "to", "float", "double", "half", "long", "int", "type", "type_as", "view", "reshape", "flatten", "unsqueeze",
    "squeeze", "expand", "expand_as", "detach",
})  # fmt: skip
_COMPARISONS = frozenset({"eq", "gt", "ge", "lt", "le"})  # `!= padding` holds somewhere in any real batch


def unguarded_divisions(study: Study) -> Iterator[Call]:
    """Those by a count over the whole batch, of a test on the data, which the code never looks at."""
    for call in study.example.calls:
        if call.name not in _DIVISIONS or call.by_repair or not isinstance(divisor := call.argument(1, "other"), Value):
            continue
        count = _maker(divisor)
        if count is None or count.name not in _COUNTS or divisor.rank:
            continue
        test = _maker(count.inputs[0])
        if test is not None and _may_hold_nowhere(test) and not _is_read(test):
            yield call


def _maker(value: Value) -> Call | None:
    call = value.source
    while call is not None and call.name in _RETYPING:
        call = call.inputs[0].source
    return call


def _may_hold_nowhere(test: Call) -> bool:
    """A test of the inputs against a constant. One tensor against another, or against its own mean, may always hold."""
    if test.name.strip("_") not in _COMPARISONS or len(test.inputs) != 1 or test.outputs[0].dtype != torch.bool:
        return False
    makers = [test, *test.ancestors()]
    from_inputs = any(value.role is Role.INPUT for call in makers for value in call.inputs)
    return from_inputs and not any(call.name in ops.SUMMARIES for call in makers[1:3])


def _is_read(test: Call) -> bool:
    later = set(test.descendants())
    return any(read in later for read in test.run.reads)
