"""Apply the rules to the whole grid, and extend each fault found on the batch axis to the other axes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..contract.faults import Evidence, Rule, UnknownFailure
from ..contract.points import Points, union_of
from ..contract.records import Kind
from ..contract.study import Study
from ..sizes import union
from ..sweep.entries import Unknown
from ..sweep.result import Sweep
from .claims import Claim, RuleResults, apply_rules
from .space import Space


def apply_rules_to_grid(
    of_batch: RuleResults,
    rules: Sequence[Rule],
    open_studies: Callable[[], list[Study]],
    grids: Sequence[Sweep],
    space: Space,
) -> tuple[RuleResults, tuple[Unknown, ...]]:
    """Return the results with the grid's claims and every claim's points, and the requested points that are undecided.

    The grid's claims come first, so that of two repairs for one site, the one that knows every axis is made.
    """
    rules_for_grids = [rule for rule in rules if rule.any_axis]
    of_grid = apply_rules(rules_for_grids, lambda: [study.across for study in open_studies() if study.across], space)
    grid_claims = [part for claim in of_grid.claims for part in _explained_by_batch(claim, of_batch.claims, space)]
    inferred = space.containing(union_of(grid.inferred for grid in grids))
    batch_claims = [
        _with_points(_explained_by_grid(claim, grid_claims), grid_claims, inferred, space) for claim in of_batch.claims
    ]
    undecided = [
        Unknown(space.at_any_length(space.batches.containing(entry.points.sizes)), entry.reason)
        for entry in of_batch.undecided
    ]
    undecided += [Unknown(space.containing(entry.points), entry.reason) for entry in of_grid.undecided]
    errors, unchecked = (*of_batch.errors, *of_grid.errors), (*of_batch.unchecked, *of_grid.unchecked)
    return RuleResults((*grid_claims, *batch_claims), of_batch.undecided, errors, unchecked), tuple(undecided)


def _symptoms(claim: Claim) -> set[Any]:
    return {(claim.training, failure.site, failure.kind) for failure in claim.fault.explains}


def _is_unexplained(claim: Claim) -> bool:
    return isinstance(claim.rule, UnknownFailure)


def _explained_by_batch(claim: Claim, of_batch: Sequence[Claim], space: Space) -> Iterator[Claim]:
    """Split a grid's unexplained failure, and give a rule of the batch the points at the sizes that it explains."""
    if _is_unexplained(claim):
        for other in of_batch:
            is_cause = not other.rule.any_axis and not other.fault.warning and _symptoms(other) & _symptoms(claim)
            if is_cause and (points := claim.points & space.at_any_length(other.sizes)):
                fault = replace(
                    other.fault, sizes=claim.fault.sizes, run=claim.fault.run, explains=claim.fault.explains
                )
                yield replace(
                    claim, rule=other.rule, fault=fault, sizes=space.at_example_lengths(points).sizes, points=points
                )
                rest = claim.points - points
                claim = replace(claim, sizes=space.at_example_lengths(rest).sizes, points=rest)
    if claim.points:
        yield claim


def _explained_by_grid(claim: Claim, of_grid: Sequence[Claim]) -> Claim:
    """Give an unexplained failure the rule that explains it in the grid, as for a loader's longest sample."""
    if not _is_unexplained(claim):
        return claim
    for other in of_grid:
        if not other.fault.warning and _symptoms(other) & _symptoms(claim):
            own = claim.fault
            return replace(
                claim, rule=other.rule, fault=replace(other.fault, sizes=own.sizes, run=own.run, explains=own.explains)
            )
    return claim


def _with_points(claim: Claim, of_grid: Sequence[Claim], inferred: Points, space: Space) -> Claim:
    """Give a claim of the batch its points: every length, unless the grid's own runs and rules would show it there."""
    fault, anywhere = claim.fault, space.at_any_length(claim.sizes)
    runs = [failure.run for failure in fault.explains] or filter(None, [fault.run])
    special = [run.case for run in runs if not run.case.is_plain]
    if any(case.samples for case in special) and any(_symptoms(other) & _symptoms(claim) for other in of_grid):
        return claim  # it is the sample's length that fails, and the grid has the points
    has_no_grid = any(not failure.run.points for failure in fault.explains)  # as in a mode that runs at no size
    if special or has_no_grid or fault.whole_batch or any(failure.kind is Kind.VALUES for failure in fault.explains):
        unseen = anywhere
    elif not claim.rule.any_axis:
        shown = space.batches.containing(union(failure.sizes for failure in fault.explains))
        unseen = space.at_any_length(claim.sizes - shown)
    else:  # a probe has no formulas to predict a limit from
        unseen = anywhere & inferred if fault.evidence is Evidence.PREDICTED else anywhere.none
    return replace(claim, points=unseen | space.at_example_lengths(anywhere))
