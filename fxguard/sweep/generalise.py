"""Give the lengths in a real run formulas, so that it can stand for sizes that were not run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..contract.records import Trace, Value
from ..core.formula import Dim, fit, fit_staircase
from ..core.policy import Policy


def formulas(trace: Trace, others: Sequence[Trace], policy: Policy) -> dict[Value, tuple[int, ...]]:
    """Return new shapes for the trace's values, with a `Dim` where a formula gives a length in the other traces too."""

    @functools.cache
    def formula(points: tuple[tuple[int, int], ...]) -> Any:
        # A linear formula need only hold for the largest runs, since code often treats small batches apart.
        linear = fit(points[-policy.runs_in_a_linear_fit :])
        if len(points) < policy.runs_in_a_staircase or fit(points) is not None:
            return linear
        staircase = fit_staircase(points, policy.short_periods)
        return linear if staircase is None else staircase

    shapes = {}
    for call in trace.calls:
        twins = [(other.size, twin.inputs + twin.outputs) for other in others if (twin := other.by_key.get(call.key))]
        for position, value in enumerate(call.inputs + call.outputs):
            same = [(size, values[position]) for size, values in twins if position < len(values)]
            same = [(size, other) for size, other in (*same, (trace.size, value)) if other.rank == value.rank]
            if len({other.shape for _, other in same}) > 1:
                found = [formula(tuple((size, v.shape[axis]) for size, v in same)) for axis in range(value.rank)]
                shapes[value] = tuple(map(_length, value.shape, found))
    return shapes


def _length(length: int, formula: Any) -> int:
    return Dim(length, formula) if formula is not None and formula.free_symbols else length
