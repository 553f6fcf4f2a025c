"""Give the lengths in a real run formulas, so that it can stand for sizes that were not run."""

from __future__ import annotations

from collections.abc import Sequence

from ..contract.records import Trace, Value
from ..core.formula import Dim, fit


def formulas(trace: Trace, others: Sequence[Trace]) -> dict[Value, tuple[int, ...]]:
    """New shapes for the trace's values, with a `Dim` where a length lies on a line through those in the others."""
    shapes = {}
    for call in trace.calls:
        twins = [(other.size, twin.inputs + twin.outputs) for other in others if (twin := other.by_key.get(call.key))]
        for position, value in enumerate(call.inputs + call.outputs):
            same = [(size, values[position]) for size, values in twins if position < len(values)]
            same = [(size, other) for size, other in (*same, (trace.size, value)) if other.rank == value.rank]
            if len({other.shape for _, other in same}) > 1:
                lines = [fit([(size, other.shape[axis]) for size, other in same]) for axis in range(value.rank)]
                shapes[value] = tuple(
                    Dim(n, line) if line is not None and line.free_symbols else n
                    for n, line in zip(value.shape, lines, strict=True)
                )
    return shapes
