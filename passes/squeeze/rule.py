from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Fault, Rule, Study

from .axes import NAMES, asked_by, squeezes_index
from .harm import harmful_squeezes


class Squeeze(Rule):
    """A squeeze drops the batch axis when the batch is one, or another axis when its length is.

    `x.squeeze()` removes every axis of length one. At batch 1, or on a replica that gets one row, that includes the
    batch axis: a later line raises, or the model silently returns another shape or other values. A squeeze that makes
    no difference to the result is not reported. Several in a row, which each would drop the axis, are all reported.

    The repair squeezes the axes that the call squeezes at other sizes. Where one squeeze is given both `(batch,
    length)` and `(batch, 1)`, the repair goes around its function, and tells them apart by their order. `fxguard
    fix` writes those axes into the call.
    """

    code = "FXG201"
    name = "squeeze"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        message, suggestion = (
            "squeeze() also drops the axis of the rows",
            "name the axes, as in squeeze(-1) or flatten(1)",
        )
        for fault in harmful_squeezes(study, lambda call: not squeezes_index(call), message, suggestion):
            if (axis := study.other_axis(fault.sizes)) and not _drops_the_rows(fault):
                fault.message = f"squeeze() also drops the {axis} axis"
            yield fault


def _drops_the_rows(fault: Fault) -> bool:
    """Going by the first axis, which holds the rows of most tensors."""
    calls = [call for call in fault.run.calls if call.location == fault.location] if fault.run else []
    squeezes = [call for call in calls if call.name in NAMES and call.inputs[0].rank]
    return any(call.run.size == call.inputs[0].shape[0] == 1 and 0 in asked_by(call) for call in squeezes)
