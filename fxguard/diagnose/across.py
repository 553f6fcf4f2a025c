"""Hear the rules about the grid, and join what they say to what was found at the example's lengths."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..contract.faults import Evidence, Rule, UnknownFailure
from ..contract.records import Case, Kind
from ..contract.study import Study
from ..sizes import SizeSet, union
from ..sweep.grid.sweep import GridSweep
from .claims import Claim, RuleResults, apply_rules
from .space import Space

Reasons = tuple[tuple[SizeSet, str], ...]


def apply_rules_to_grid(
    line: RuleResults,
    rules: Sequence[Rule],
    open_studies: Callable[[], list[Study]],
    grids: Sequence[GridSweep],
    space: Space,
) -> tuple[RuleResults, Reasons]:
    """Gives the results with the grid's claims and every claim's points, and the requested points that are undecided.

    The grid's claims come first, so that of two repairs for one site, the one that knows every axis is made.
    """
    heard = apply_rules(
        [rule for rule in rules if rule.any_axis], lambda: [s.across for s in open_studies() if s.across], space
    )
    of_grid = [part for claim in heard.claims for part in _as_on_the_line(claim, line.claims, space)]
    inferred = space.containing(union(grid.inferred for grid in grids))
    of_line = [_with_points(_as_in_the_grid(claim, of_grid), of_grid, inferred, space) for claim in line.claims]
    undecided = [(space.at_any_length(space.batches.containing(sizes)), why) for sizes, why in line.undecided]
    undecided += [(space.containing(points), why) for points, why in heard.undecided]
    errors, unchecked = (*line.errors, *heard.errors), (*line.unchecked, *heard.unchecked)
    return RuleResults((*of_grid, *of_line), line.undecided, errors, unchecked), tuple(undecided)


def _symptoms(claim: Claim) -> set[Any]:
    return {(claim.training, failure.site, failure.kind) for failure in claim.fault.explains}


def _is_unexplained(claim: Claim) -> bool:
    return isinstance(claim.rule, UnknownFailure)


def _as_on_the_line(claim: Claim, line: Sequence[Claim], space: Space) -> Iterator[Claim]:
    """A rule that looks at the batch alone also explains its failure at the other lengths of the same batch sizes."""
    if _is_unexplained(claim):
        for other in line:
            is_cause = not other.rule.any_axis and not other.fault.warning and _symptoms(other) & _symptoms(claim)
            if is_cause and (points := claim.points & space.at_any_length(other.sizes)):
                fault = replace(
                    other.fault, sizes=claim.fault.sizes, run=claim.fault.run, explains=claim.fault.explains
                )
                yield replace(claim, rule=other.rule, fault=fault, sizes=space.on_the_line(points), points=points)
                rest = claim.points - points
                claim = replace(claim, sizes=space.on_the_line(rest), points=rest)
    if claim.points:
        yield claim


def _as_in_the_grid(claim: Claim, of_grid: Sequence[Claim]) -> Claim:
    """A loader's longest sample fails for the reason that the grid has for its length."""
    if not _is_unexplained(claim):
        return claim
    for other in of_grid:
        if not other.fault.warning and _symptoms(other) & _symptoms(claim):
            own = claim.fault
            return replace(
                claim, rule=other.rule, fault=replace(other.fault, sizes=own.sizes, run=own.run, explains=own.explains)
            )
    return claim


def _with_points(claim: Claim, of_grid: Sequence[Claim], inferred: SizeSet, space: Space) -> Claim:
    """A fault counts at every length, unless the grid's own runs and rules would have shown it there."""
    fault, anywhere = claim.fault, space.at_any_length(claim.sizes)
    runs = [failure.run for failure in fault.explains] or filter(None, [fault.run])
    special = [run.case for run in runs if run.case != Case(run.size)]
    if any(case.samples for case in special) and any(_symptoms(other) & _symptoms(claim) for other in of_grid):
        return claim  # it is the sample's length that fails, and the grid has the points
    if special or fault.whole_batch or any(failure.kind is Kind.VALUES for failure in fault.explains):
        unseen = anywhere
    elif not claim.rule.any_axis:
        shown = space.batches.containing(union(failure.sizes for failure in fault.explains))
        unseen = space.at_any_length(claim.sizes - shown)
    else:  # a probe has no formulas to predict a limit from
        unseen = anywhere & inferred if fault.evidence is Evidence.PREDICTED else SizeSet()
    return replace(claim, points=unseen | (anywhere & space.grid.example_line))
