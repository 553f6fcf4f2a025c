"""Where parity is checked: the example, each fault's own case, and both sides of its first boundaries on each axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..contract.faults import Fault
from ..contract.points import Points, case_at
from ..contract.records import Case, Kind
from ..diagnose.claims import Claim
from ..diagnose.rounds import Diagnosis
from ..sizes import SizeSet, union
from ..sweep.result import Sweep
from ..sweep.runner import Runner


class Wanted(NamedTuple):
    """A case in which the patched model is to be compared."""

    case: Case
    is_needed: bool  # no repair is delivered without a comparison there, however late it is
    original_is_wrong: bool  # even if it raises nothing and stays finite
    fits: bool  # within the policy's limits


class _Faults(NamedTuple):
    """The faults that were found in one sweep's mode and on its grid."""

    repaired: list[Fault]
    by_repair: list[Points]  # where each repair acts; and of those, where the model then works if it does anywhere
    silent: Points
    left: Points  # where the patched model still fails

    @staticmethod
    def of(diagnosis: Diagnosis, swept: Sweep) -> _Faults:
        def own(claims: Sequence[Claim]) -> list[Claim]:
            view = swept.training, swept.points.has_other_axes
            return [claim for claim in claims if (claim.training, claim.in_grid) == view]

        grid, claims = swept.points.grid, own(diagnosis.claims)
        repaired = [claim.fault for claim in claims if claim.key in diagnosis.plan]
        silent = union(claim.fault.sizes for claim in claims if claim.fault.repair and is_silent(claim.fault))
        left = union(claim.fault.sizes for claim in own(diagnosis.rounds[-1].claims) if not claim.fault.warning)
        acting: dict[Any, SizeSet] = {}
        for fault in repaired:
            key = fault.site, type(fault.repair)
            acting[key] = fault.sizes | acting.get(key, ())
        by_repair = dict.fromkeys(Points(grid, (each - left) or each) for each in acting.values())
        return _Faults(repaired, list(by_repair), Points(grid, silent), Points(grid, left))


def wanted(diagnosis: Diagnosis, swept: Sweep) -> list[Wanted]:
    """Return the cases for one mode, smallest first. `swept` is of the first round, and has a reference."""
    found = {each.case: each for each in _of_the_batch(diagnosis, swept)}
    for grid in diagnosis.rounds[0].grids:
        if grid.training == swept.training:
            for each in _of_the_grid(diagnosis, grid):
                found.setdefault(each.case, each)
    return sorted(found.values(), key=lambda each: (each.case.size, each.case.lengths))


def is_silent(fault: Fault) -> bool:
    """Whether the original may run and stay finite, and still be wrong."""
    return not fault.explains or any(failure.kind not in (Kind.RAISES, Kind.NON_FINITE) for failure in fault.explains)


def _of_the_batch(diagnosis: Diagnosis, swept: Sweep) -> Iterator[Wanted]:
    runner, faults = swept.runner, _Faults.of(diagnosis, swept)
    example = Case(runner.example.size)
    needed = [example, *map(_own_case, faults.repaired)]
    cases = [example, *(case for case in needed if not case.is_plain)]
    for points in faults.by_repair:
        cases += map(Case, _boundaries(points.sizes, swept.points.sizes.last))
    if swept.training and any(1 in fault.sizes for fault in faults.repaired) and Case(1) not in faults.left:
        cases.append(Case(1, before=(runner.reference.size,)))  # a repair may treat a stray row in its own way
    for case in cases:
        fits = _fits(runner, case) or case.size <= max(example.size, 2)
        yield Wanted(case, case in needed, case.size in faults.silent.sizes, fits)


def _own_case(fault: Fault) -> Case:
    """Return the case that shows a fault."""
    return fault.run.case if fault.run and not fault.run.case.is_plain else Case(fault.sizes.first)


def _of_the_grid(diagnosis: Diagnosis, swept: Sweep) -> Iterator[Wanted]:
    faults = _Faults.of(diagnosis, swept)
    regions = [points & swept.runnable for points in faults.by_repair if points & swept.runnable]
    needed = [points.first for points in regions]
    around = [case for points in regions for case in _around(points, swept.runnable)]
    for case in dict.fromkeys((*needed, *around)):
        yield Wanted(case, case in needed, case in faults.silent, _fits(swept.runner, case))


def _fits(runner: Runner, case: Case) -> bool:
    return runner.bytes_at(case) <= runner.policy.parity_bytes and runner.cost_at(case) < runner.policy.parity_cost


def _around(points: Points, runnable: Points) -> Iterator[Case]:
    """For each axis, yield the boundaries that are met in going along it from the first point where that leaves."""
    grid = points.grid
    inside, outside = grid.mask(points.numbers), grid.mask((runnable - points).numbers)
    for dim, name in enumerate(grid.names):
        if crossing := grid.points(inside & outside.any(dim, keepdims=True)):
            along = (grid.along(name, grid.point(crossing.first)) & runnable.numbers).array()
            positions = SizeSet(np.flatnonzero(inside.ravel()[along - 1]) + 1)
            yield from (case_at(grid, int(along[position - 1])) for position in _boundaries(positions, len(along)))


def _boundaries(failing: SizeSet, largest: int) -> list[int]:
    """Return both sides of where the failures start, of where they first stop, and of where they start again."""
    start = failing.first
    stop = (SizeSet(range(start, largest + 1)) - failing).first
    again = failing.above(stop).first if stop else 0
    sizes = (start - 1, start, start + 1, stop - 1, stop, again)
    return [n for n in dict.fromkeys(sizes) if 0 < n <= largest]
