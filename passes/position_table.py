from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Call, Fault, Role, Rule, Study, Value, ops
from fxguard.rules.lengths import is_stored, raising_at_some_lengths, roots

_LOOKUPS = frozenset({"embedding", "__getitem__", "index_select", "gather"})
_MEETINGS = frozenset({"expand", "expand_as", "scaled_dot_product_attention", *ops.ELEMENTWISE})


class PositionTable(Rule):
    """An input is longer than a table of positions, or does not have the one length that the table has.

    A lookup by `arange(length)` runs off the table. A slice such as `table[:, :length]` stops at its end, and the
    next line meets a tensor that is too short. The same goes for a stored causal mask.

    Not repaired: cutting the input, a longer table and interpolating it all change what the model computes.
    """

    code = "FXG313"
    name = "position-table"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure, call, axis, working in raising_at_some_lengths(study):
            table = _table(call)
            if table is None:
                continue
            origin = roots(table)[0]
            remedy = f"keep the {axis} at {working}, or interpolate the table to the input's"
            if len(working) > 1 and max(failure.run.lengths.values()) > working.last:
                remedy = f"cut the {axis} to {working.last}, or make the table longer"
            message = f"The {axis} does not fit a table of positions"
            detail = f"{origin.name}, of shape {tuple(map(int, origin.shape))}"
            yield Fault.at(call, failure.sizes, message, detail=detail, suggestion=remedy, explains=[failure])


def _table(call: Call) -> Value | None:
    stored = [value for value in call.inputs if is_stored(value)]
    if not stored or call.name in _MEETINGS:
        return next(iter(stored), None)
    indices = [value for value in call.inputs if not value.dtype.is_floating_point and _holds_positions(value)]
    tables = [value for value in stored if value not in indices] or stored
    return tables[0] if call.name in _LOOKUPS and indices else None


def _holds_positions(index: Value) -> bool:
    if index.role is Role.INPUT:  # tokens are the same at every length, so these are `position_ids`
        return True
    makers = index.makers()
    return any(maker.name in ops.COUNTS for maker in makers) or (bool(makers) and is_stored(index))
