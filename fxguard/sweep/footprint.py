"""The bytes that a real run would make at a size, from the shapes of the runs so far.

They need not grow in line with the batch: a table of pairs grows as its square.
"""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from ..contract.records import Call, Trace, Value
from ..core.formula import Dim, by_symbol, evaluate
from ..grid import BATCH_AXIS, Point
from ..record.proof import Proof

_AS_A_SQUARE = 1.5  # a length that grows faster than this power of the batch counts as its square


class Footprint:
    def __init__(self, measured: Sequence[Trace], proofs: Sequence[Proof]) -> None:
        """`measured` are runs at one size each, and at least one of them works. `proofs` are of the batch alone."""
        self.base = max((trace for trace in measured if not trace.error), key=lambda trace: trace.size)
        smaller = [trace for trace in measured if 2 * trace.size <= self.base.size]
        other = max(smaller, key=lambda trace: (not trace.error, trace.size), default=None)
        self.by_degree = _bytes_by_degree(self.base, other)
        self.classes = [(each.points.sizes, bytes_by_formula(each.trace)) for each in proofs if not each.trace.error]

    def at(self, size: int) -> float:
        """Return the bytes for a batch size: exactly if a proof has that size, and otherwise by extrapolation."""
        for sizes, formulas in self.classes:
            if size in sizes:
                return bytes_from(formulas, {BATCH_AXIS: size})
        return sum(count * (size / self.base.size) ** degree for degree, count in self.by_degree.items())


def largest_where(holds: Callable[[int], bool], limit: int) -> int:
    """Return the largest size up to `limit` for a condition that holds up to some size and no further."""
    return bisect.bisect_left(range(1, limit + 1), True, key=lambda size: not holds(size))


def _made(trace: Trace) -> list[tuple[Call, int, Value]]:
    """Return each tensor that the run made, with its call and its position among its call's results."""
    return [(call, i, value) for call in trace.calls if not call.in_place for i, value in enumerate(call.outputs)]


def bytes_by_formula(trace: Trace) -> Counter[tuple[Any, ...]]:
    """Return the bytes of a symbolic run as a sum: for each product of lengths that follow an axis, its factor."""
    found = Counter[tuple[Any, ...]]()
    for _, _, value in _made(trace):
        following = tuple(length.formula for length in value.shape if isinstance(length, Dim))
        fixed = [length for length in value.shape if not isinstance(length, Dim)]
        found[following] += math.prod(fixed) * value.dtype.itemsize
    return found


def bytes_from(formulas: Counter[tuple[Any, ...]], point: Point) -> float:
    """Evaluate the result of `bytes_by_formula` at one point."""
    sizes = by_symbol(point)
    return sum(factor * math.prod(float(evaluate(n, sizes)) for n in lengths) for lengths, factor in formulas.items())


def _bytes_by_degree(base: Trace, other: Trace | None) -> Counter[int]:
    """Split the base run's bytes by the power of the batch that they grow with."""
    made, made_by_other = _made(base), _made(other) if other else []
    counts, other_counts = (Counter(call.site for call, _, _ in group) for group in (made, made_by_other))
    twins = {(call.key, position): value for call, position, value in made_by_other}
    found = Counter[int]()
    for call, position, value in made:
        # A loop's later turns have no twin, and are like its first.
        twin = twins.get((call.key, position)) or twins.get(((call.site, call.name, 0), 0))
        if other is None or twin is None or twin.rank != value.rank:
            degree = max(value.shape.count(base.size), 1)
        else:
            is_loop = counts[call.site] > other_counts[call.site]
            degree = is_loop + _degree(value, twin, base.size / other.size)
        found[degree] += math.prod(value.shape) * value.dtype.itemsize
    return found


def _degree(value: Value, twin: Value, growth: float) -> int:
    """Return the power of the batch that a tensor grows with. `twin` is the same tensor in a batch so much smaller."""
    degree = 0
    for length, before in zip(value.shape, twin.shape, strict=True):
        if length != before:
            is_square = not value.selected and length > before * growth**_AS_A_SQUARE
            degree += 2 if is_square else 1
    return degree
