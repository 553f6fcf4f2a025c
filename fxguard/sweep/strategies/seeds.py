"""Where a random number steers the code, as in LayerDrop, run a small size with other random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...contract.records import Call, Case, Trace
from ...core import ops
from ...core.location import Location
from ...core.shortcuts import Declined
from ..entries import Entry, Unknown
from ..ledger import Known
from ..runner import Runner
from .strategy import Strategy


class _Toss(NamedTuple):
    """The way that a test such as `if torch.rand(()) < 0.1` went in one run."""

    location: Location
    size: int
    side: bool


def vary_seed(runner: Runner, known: Known) -> Iterator[Entry]:
    """Run other seeds. If chance alone fails the reference's size, it may fail any, so every size is then undecided."""
    reference = runner.reference
    if known.fails_for_some_rows_everywhere:
        yield Declined("every size fails already")
    elif not reference.real or not (reference.drew_in_python or _is_steered_by_chance(runner)):
        yield Declined("no random number is seen to steer the code")
    else:
        yield from _run_other_seeds(runner, known)
        seeded = [cover for cover in known.covers if cover.case.seed and cover.size == reference.size]
        if any(cover.symptom for cover in seeded) and not runner.cover(reference).symptom:
            yield Unknown(known.points, f"batch {reference.size} fails with some random numbers, and so may any size")


def _run_other_seeds(runner: Runner, known: Known) -> Iterator[Entry]:
    """Draw again until no new path turns up, and each coin has shown both its sides at each size."""
    reference, policy = runner.reference, runner.policy
    sizes = [size for size in sorted({reference.size, known.sizes.first}) if runner.can_afford(Case(size))]
    sites, tosses = {call.site for call in reference.calls}, set(_tosses(reference))
    quiet, spent = 0, 0.0
    for seed in range(1, policy.most_seeds + 1):
        traces = []
        for size in sizes:
            cover = runner.run(Case(size, seed=seed))
            yield cover
            traces.append(cover.trace)
        new = {call.site for trace in traces for call in trace.calls} - sites
        sites |= new
        tosses |= {toss for trace in traces for toss in _tosses(trace)}
        quiet = 0 if new else quiet + 1
        cost = sum(trace.cost for trace in traces)
        spent += cost
        is_quiet = quiet >= (policy.quiet_seeds_if_costly if cost >= policy.seed_cost else policy.quiet_seeds)
        has_both_sides = all(toss._replace(side=not toss.side) in tosses for toss in tosses)
        if is_quiet and (has_both_sides or spent >= policy.coin_cost):
            break


def _is_steered_by_chance(runner: Runner) -> bool:
    """Whether a value that the code reads comes, within a few calls, from one of torch's random numbers."""
    if not runner.reference.reads:
        return False
    for read in runner.cover(runner.reference).reads[: runner.policy.draws_looked_at]:
        for call in read.ancestors()[: runner.policy.draw_depth]:
            if call.name == "uniform_" or (not call.inputs and "rand" in call.name):
                return True
    return False


def _tosses(trace: Trace) -> Iterator[_Toss]:
    for read in trace.reads:
        comparison = read.inputs[0].source if read.inputs else None
        if isinstance(read.result, bool) and comparison and _is_a_coin(comparison):
            yield _Toss(read.location, trace.size, read.result)


def _is_a_coin(comparison: Call) -> bool:
    """Whether a call compares a random number with odds between 0 and 1. LayerDrop that is turned off has odds of 0."""
    if ops.plain_name(comparison.name) not in ops.ORDER_COMPARISONS:
        return False
    draw, odds = comparison.inputs[0].source, comparison.argument(1, "other")
    return draw is not None and draw.name == "rand" and isinstance(odds, float) and 0 < odds < 1


STRATEGY = Strategy("other random numbers", vary_seed)
