"""The parts of a report that speak of the whole grid: its regions, and the axis and the points of each finding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..contract.points import Points, union_of
from ..grid import BATCH_AXIS
from ..report.model import Finding, Regions
from ..report.region import Region
from ..sizes import SizeSet
from . import verdicts
from .claims import Claim
from .rounds import Diagnosis
from .space import Space


def of(diagnosis: Diagnosis, space: Space, transformed: bool, inferred_sizes: SizeSet) -> Regions:
    """Return the verdicts on a grid. `inferred_sizes` are the batch sizes that are inferred at every length."""
    grids = (*diagnosis.rounds[0].grids, *diagnosis.rounds[-1].grids)
    failing, remaining, accepted, undecided, reason = verdicts.of_points(diagnosis, transformed, space)
    undecided -= remaining
    inferred = space.containing(union_of(grid.inferred for grid in grids)) | space.at_any_length(inferred_sizes)
    left_out = space.containing(union_of(grid.left_out for grid in grids))
    checked = (space.points - left_out) | failing | remaining | accepted | undecided
    return Regions(
        checked=_region(checked, space),
        failing=_region(failing, space),
        remaining=_region(remaining, space),
        undecided=_region(undecided, space),
        inferred=_region((inferred - undecided) & checked, space),
        reason=reason if undecided else "",
        accepted=_region(accepted, space),
    )


def after_lost_device(diagnosis: Diagnosis, space: Space, findings: Sequence[Finding], reason: str) -> Regions:
    """Return the regions of work that has ended early: what was found fails, and the rest is undecided."""
    failing = union_of(round_.failing_points for round_ in diagnosis.rounds[:1])
    failing |= union_of(points_of(finding) for finding in findings if finding.severity == "error")
    return Regions(
        checked=_region(space.points, space),
        failing=_region(failing, space),
        remaining=_region(failing, space),
        undecided=_region(space.points - failing, space),
        inferred=_region(space.points.none, space),
        reason=reason,
    )


def _region(points: Points, space: Space) -> Region:
    return Region(space.grid, points.numbers)


def points_of(finding: Finding) -> Points:
    return Points(finding.region.grid, finding.region.points) if finding.region else Points.of_sizes(())


def by_axis(same: list[Claim], space: Space) -> Iterator[list[Claim]]:
    """Yield one site's claims, in two groups if it fails both at some batch sizes and at some lengths.

    The first group is of the batch sizes that fail whatever the lengths. The other points are a fault apart.
    """
    points = space.points.none | union_of(claim.points for claim in same)
    always = space.at_any_length(points.sizes - (space.points - points).sizes)
    rest = points - always
    others = (space.points - always).numbers
    if not always or not rest or space.grid.axes_behind(rest.numbers, others)[:1] == (BATCH_AXIS,):
        yield same
        return
    yield [replace(claim, points=claim.points & always) for claim in same if claim.points & always or not claim.points]
    whole = rest.at_every_batch_size() & points
    sizes = space.at_example_lengths(whole).sizes
    yield [replace(claim, points=whole, sizes=sizes) for claim in same if claim.points & rest]


def placed(finding: Finding, points: Points, space: Space) -> Finding:
    """Return the finding with these points, and with the sizes of the axis that they say the most about."""
    if not points:
        return finding
    grid, region = space.grid, _region(points, space)
    behind = grid.axes_behind(points.numbers, space.points.numbers)
    others = [name for name in behind if name != BATCH_AXIS]
    batch_sizes = space.at_example_lengths(points).sizes
    if batch_sizes and (not others or BATCH_AXIS in behind):
        return replace(finding, region=region, axis=BATCH_AXIS, sizes=batch_sizes)
    axis = others[0] if others else grid.names[1]
    usual = Points(grid, grid.box({name: [length] for name, length in grid.example_lengths.items() if name != axis}))
    return replace(finding, region=region, axis=axis, sizes=((points & usual) or points).sizes_on(axis))
