"""Find the failures that depend on a length, and the tensors that their operands come from."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from . import Call, Failure, Kind, Location, Role, SizeSet, Study, Value, union

_STORED = (Role.PARAMETER, Role.BUFFER, Role.ATTRIBUTE)


class ByLength(NamedTuple):
    """A call of the forward that raises, on a line that does so at only some lengths."""

    failure: Failure
    call: Call
    axis: str  # in words, as `Study.other_axis` gives it
    working: SizeSet  # its lengths at which the model works for some batch size


def raising_at_some_lengths(study: Study) -> Iterator[ByLength]:
    if study.grid is None:
        return
    by_line: dict[Location, list[Failure]] = {}
    for failure in study.failures:
        if failure.kind is Kind.RAISES and not failure.in_backward:
            by_line.setdefault(failure.location, []).append(failure)
    works = union(run.sizes for run in study.runs if not run.failure)
    for failures in by_line.values():
        points = union(failure.sizes for failure in failures)
        names = set(study.grid.axes_behind(points, study.sizes)) & set(study.grid.names[1:])
        axis, working = study.other_axis(points), union(study.grid.sizes_on(name, works) for name in names)
        for failure in failures:
            if axis and failure.call and failure.call.key in study.example.by_key:
                yield ByLength(failure, failure.call, axis, working)


def roots(value: Value) -> list[Value]:
    """The tensors that this one is made from, and that no call made."""
    return [each for each in (value, *(v for call in value.makers() for v in call.inputs)) if each.source is None]


def is_stored(value: Value) -> bool:
    """Whether it comes from the model's own tensors alone, as a slice of a table does."""
    found = roots(value)
    return bool(found) and all(root.role in _STORED for root in found)


def common_step(lengths: SizeSet) -> int:
    """Of the longer ones, since a length of one broadcasts, and so works by chance."""
    longer = lengths.array()[(len(lengths) - 1) // 2 :]
    return int(np.gcd.reduce(longer)) if len(longer) > 1 else 1
