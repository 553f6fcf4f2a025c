"""The parts of a report that speak of the whole grid: its regions, and the axis and the points of each finding."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..grid import BATCH_AXIS
from ..report.model import Finding, Regions
from ..report.region import Region
from ..sizes import SizeSet, union
from . import verdicts
from .claims import Claim
from .rounds import Diagnosis
from .space import Space


def of(diagnosis: Diagnosis, space: Space, transformed: bool, inferred_sizes: SizeSet) -> Regions:
    """`inferred_sizes` are the batch sizes that are inferred even at the example's lengths."""
    first, last = diagnosis.rounds[0], diagnosis.rounds[-1]
    measure = verdicts.Measure(lambda claim: claim.points, lambda round_: round_.undecided_points, space.points)
    failing, remaining, accepted, undecided, reason = verdicts.settle(diagnosis, transformed, measure)
    undecided -= remaining
    inferred = space.containing(union(grid.inferred for grid in (*first.grids, *last.grids)))
    inferred = (inferred | space.at_any_length(inferred_sizes)) - undecided
    left_out = space.containing(union(grid.left_out for grid in (*first.grids, *last.grids)))
    checked = space.points - left_out | failing | remaining | accepted | undecided
    region = functools.partial(Region, space.grid)
    return Regions(
        region(checked), region(failing), region(remaining), region(undecided), region(inferred & checked),
        reason if undecided else "", region(accepted),
    )  # fmt: skip


def after_lost_device(diagnosis: Diagnosis, space: Space, findings: Sequence[Finding], reason: str) -> Regions:
    failing = diagnosis.rounds[0].failing_points if diagnosis.rounds else SizeSet()
    failing |= union(finding.region.points for finding in findings if finding.region and finding.severity == "error")
    region, undecided = functools.partial(Region, space.grid), space.points - failing
    return Regions(region(space.points), region(failing), region(failing), region(undecided), region(SizeSet()), reason)


def by_axis(same: list[Claim], space: Space) -> Iterator[list[Claim]]:
    """One site's claims. If it fails at some batch sizes whatever the lengths, the other points are a fault apart."""
    points = union(claim.points for claim in same)
    always = space.grid.sizes_on(BATCH_AXIS, points) - space.grid.sizes_on(BATCH_AXIS, space.points - points)
    slab = space.at_any_length(always)
    rest = points - slab
    if not slab or not rest or space.grid.axes_behind(rest, space.points - slab)[:1] == (BATCH_AXIS,):
        yield same
        return
    yield [replace(claim, points=claim.points & slab) for claim in same if claim.points & slab or not claim.points]
    whole = space.grid.points(space.grid.mask(rest).any(0, keepdims=True)) & points  # at those batch sizes too
    yield [replace(claim, points=whole, sizes=space.on_the_line(whole)) for claim in same if claim.points & rest]


def placed(finding: Finding, points: SizeSet, space: Space) -> Finding:
    """The finding with these points, and with the sizes of the axis that they say the most about."""
    if not points:
        return finding
    grid, region = space.grid, Region(space.grid, points)
    behind = grid.axes_behind(points, space.points)
    others = [name for name in behind if name != BATCH_AXIS]
    on_the_line = space.on_the_line(points)
    if on_the_line and (not others or BATCH_AXIS in behind):
        return replace(finding, region=region, axis=BATCH_AXIS, sizes=on_the_line)
    axis = others[0] if others else grid.names[1]
    usual = grid.box({name: [length] for name, length in grid.example_lengths.items() if name != axis})
    return replace(finding, region=region, axis=axis, sizes=grid.sizes_on(axis, points & usual or points))
