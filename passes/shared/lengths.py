"""What the rules about lengths share."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fxguard.rules import Call, Failure, Kind, Role, SizeSet, Study, Value, union

CONVOLUTIONS = frozenset({"conv1d", "conv2d", "conv3d"})
POOLINGS = frozenset(
    f"{kind}_pool{rank}d{ending}"
    for kind in ("max", "avg", "lp")
    for rank in (1, 2, 3)
    for ending in ("", "_with_indices")
)
_STORED = (Role.PARAMETER, Role.BUFFER, Role.ATTRIBUTE)


def raising_at_some_lengths(study: Study) -> Iterator[tuple[Failure, Call, str]]:
    """Each failure in a call of the forward, if the line that it is on fails at only some lengths, with their axis."""
    raising = [f for f in study.failures if study.grid and f.kind is Kind.RAISES and f.call and not f.in_backward]
    by_line = {f.location: union(other.sizes for other in raising if other.location == f.location) for f in raising}
    axes = {location: study.other_axis(sizes) for location, sizes in by_line.items()}
    for failure in raising:
        if failure.call and axes[failure.location] and failure.call.key in study.example.by_key:
            yield failure, failure.call, axes[failure.location]


def roots(value: Value) -> list[Value]:
    """The tensors that this one is made from, and that no call made."""
    makers = (value.source, *value.source.ancestors()) if value.source else ()
    return [each for each in (value, *(v for call in makers for v in call.inputs)) if each.source is None]


def is_stored(value: Value) -> bool:
    """Whether it comes from the model's own tensors alone, as a slice of a table does."""
    found = roots(value)
    return bool(found) and all(root.role in _STORED for root in found)


def working_lengths(study: Study, axis: str) -> SizeSet:
    """Those at which some batch size works. `axis` may name several, as "height or width" does."""
    assert study.grid is not None
    working = union(run.sizes for run in study.runs if not run.failure)
    return union(study.grid.sizes_on(name, working) for name in axis.split(" or "))


def common_step(lengths: SizeSet) -> int:
    """Of the longer ones, since a length of one broadcasts, and so works by chance."""
    longer = lengths.array()[(len(lengths) - 1) // 2 :]
    return int(np.gcd.reduce(longer)) if len(longer) > 1 else 1
