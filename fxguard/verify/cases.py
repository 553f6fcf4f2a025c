"""Where parity is checked: the example, each fault's own case, and both sides of its first boundaries on each axis."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..contract.faults import Fault
from ..contract.records import Case, Kind
from ..diagnose.claims import Claim
from ..diagnose.rounds import Diagnosis
from ..grid import Grid
from ..sizes import SizeSet, union
from ..sweep.grid.runner import PointRunner
from ..sweep.sweep import Sweep


class Wanted(NamedTuple):
    case: Case
    is_needed: bool  # no repair is delivered without a comparison there, however late it is
    original_is_wrong: bool  # even if it raises nothing and stays finite
    fits: bool  # within the policy's limits


class _Faults(NamedTuple):
    """Of one mode, either at the example's lengths or in the grid."""

    repaired: list[Fault]
    silent: SizeSet
    left: SizeSet  # where the patched model still fails

    @staticmethod
    def of(diagnosis: Diagnosis, training: bool, in_grid: bool) -> _Faults:
        def own(claims: Sequence[Claim]) -> list[Claim]:
            return [claim for claim in claims if (claim.training, claim.in_grid) == (training, in_grid)]

        claims = own(diagnosis.claims)
        return _Faults(
            [claim.fault for claim in claims if claim.key in diagnosis.plan],
            union(claim.fault.sizes for claim in claims if claim.fault.repair and is_silent(claim.fault)),
            union(claim.fault.sizes for claim in own(diagnosis.rounds[-1].claims) if not claim.fault.warning),
        )

    @property
    def by_repair(self) -> list[SizeSet]:
        """Where each repair acts. Where the model then works, if it does anywhere."""
        sizes: dict[Any, SizeSet] = {}
        for fault in self.repaired:
            key = fault.site, type(fault.repair)
            sizes[key] = fault.sizes | sizes.get(key, ())
        return list(dict.fromkeys(each - self.left or each for each in sizes.values()))


def wanted(diagnosis: Diagnosis, swept: Sweep) -> list[Wanted]:
    """`swept` is of the first round, and has a reference."""
    found = {each.case: each for each in _on_the_line(diagnosis, swept)}
    for grid in diagnosis.rounds[0].grids:
        if grid.runner.program.training == swept.training:
            for each in _in_the_grid(diagnosis, grid.runner):
                found.setdefault(each.case, each)
    return sorted(found.values(), key=lambda each: (each.case.size, each.case.lengths))


def is_silent(fault: Fault) -> bool:
    """Whether the original may run and stay finite, and still be wrong."""
    return not fault.explains or any(failure.kind not in (Kind.RAISES, Kind.NON_FINITE) for failure in fault.explains)


def _on_the_line(diagnosis: Diagnosis, swept: Sweep) -> Iterator[Wanted]:
    runner, faults = swept.runner, _Faults.of(diagnosis, swept.training, in_grid=False)
    example, policy = runner.program.example, runner.policy
    assert runner.reference is not None
    needed = [Case(example.size), *map(_own_case, faults.repaired)]
    cases = [Case(example.size), *(case for case in needed if case != Case(case.size))]
    for sizes in faults.by_repair:
        cases += map(Case, _boundaries(sizes, diagnosis.job.batches.local.last))
    if swept.training and any(1 in fault.sizes and 1 not in faults.left for fault in faults.repaired):
        cases.append(Case(1, before=(runner.reference.size,)))  # a repair may treat a stray row in its own way
    for case in cases:
        fits = runner.bytes_at(case.size) <= policy.parity_bytes and runner.cost_at(case.size) < policy.parity_cost
        yield Wanted(case, case in needed, case.size in faults.silent, fits or case.size <= max(example.size, 2))


def _own_case(fault: Fault) -> Case:
    """The case that shows a fault."""
    is_special = fault.run is not None and fault.run.case != Case(fault.run.size)
    return fault.run.case if fault.run and is_special else Case(fault.sizes.first)


def _in_the_grid(diagnosis: Diagnosis, runner: PointRunner) -> Iterator[Wanted]:
    faults, policy = _Faults.of(diagnosis, runner.program.training, in_grid=True), runner.policy
    regions = [points & runner.runnable for points in faults.by_repair if points & runner.runnable]
    needed = {points.first for points in regions}
    around = {number for points in regions for number in _around(runner.grid, points, runner.runnable)}
    for number in sorted(needed | around):
        fits = runner.bytes_at(runner.grid.point(number)) <= policy.parity_bytes
        fits &= runner.cost_at(number) < policy.parity_cost
        yield Wanted(runner.case(number), number in needed, number in faults.silent, fits)


def _around(grid: Grid, points: SizeSet, runnable: SizeSet) -> Iterator[int]:
    """For each axis, the boundaries on the first line along it that leaves the region."""
    inside, outside = grid.mask(points), grid.mask(runnable - points)
    for dim, name in enumerate(grid.names):
        if crossing := grid.points(inside & outside.any(dim, keepdims=True)):
            line = (grid.line(name, grid.point(crossing.first)) & runnable).array()
            positions = SizeSet(np.flatnonzero(inside.ravel()[line - 1]) + 1)
            yield from (int(line[position - 1]) for position in _boundaries(positions, len(line)))


def _boundaries(failing: SizeSet, largest: int) -> list[int]:
    """Both sides of where the failures start, of where they first stop, and of where they start again."""
    start = failing.first
    stop = (SizeSet(range(start, largest + 1)) - failing).first
    again = failing.above(stop).first if stop else 0
    sizes = (start - 1, start, start + 1, stop - 1, stop, again)
    return [n for n in dict.fromkeys(sizes) if 0 < n <= largest]
