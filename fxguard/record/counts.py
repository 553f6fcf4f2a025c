"""Find, in real runs, a count of the rows that is looked up in a table of fixed length.

`cross_entropy(logits, arange(B))` works until the batch outgrows the classes, so small batches show nothing about
larger ones. `value_sensitive.py` finds such a call in a symbolic run. Here two sizes are compared instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..contract.cover import Cover
from ..contract.records import Call, Role, Value
from ..core import ops
from .value_sensitive import indices


def looks_up_a_count(run: Cover) -> bool:
    """Whether a second size is worth comparing. In one run, any `arange` may be a count of the rows."""
    return any(_lookups(run, lambda arange: True))


def counted_lookup(run: Cover, other: Cover) -> Call | None:
    """Return the first such call in `run`, going by `other`, which is of another size."""

    def counts_rows(arange: Call) -> bool:
        twin = other.by_key.get(arange.key)
        if twin is None or not twin.outputs:
            return False
        return twin.outputs[0].shape[0] * run.size == arange.outputs[0].shape[0] * other.size

    for call, position, length in _lookups(run, counts_rows):
        twin = other.by_key.get(call.key)
        lengths = [other_length for _, other_length in indices(twin)] if twin else []
        if lengths[position : position + 1] == [length]:
            return call
    return None


def _lookups(run: Cover, counts_rows: Callable[[Call], bool]) -> Iterator[tuple[Call, int, int]]:
    """Yield each call that looks up numbers which such an `arange` made with no help from an input.

    With it come the position of those numbers among its indices, and the length of their table.
    """
    counts: set[Value] = set()
    data: set[Value] = set()
    for call in run.calls:
        for position, (index, length) in enumerate(indices(call)):
            if index in counts and length is not None:
                yield call, position, length
        operands = call.inputs[:1] if call.name in ops.CONVERSIONS else call.inputs
        if any(value.role is Role.INPUT or value in data for value in operands):
            data.update(call.outputs)
        elif not counts.isdisjoint(operands) or (call.name == "arange" and call.outputs and counts_rows(call)):
            counts.update(call.outputs)
