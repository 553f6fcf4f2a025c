"""Where a random number steers the code, as in LayerDrop, run a small size with other random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...contract.records import Call, Case, Trace
from ...core import ops
from ...core.location import Location
from ..ledger import Ledger


class _Toss(NamedTuple):
    """The way that a line such as `if torch.rand(()) < 0.1` went."""

    line: Location
    size: int
    side: bool


def vary_seed(ledger: Ledger) -> None:
    """Draw again until no new path turns up, and each coin has shown both its sides at each size."""
    runner, reference, policy = ledger.runner, ledger.reference, ledger.policy
    if not reference.real or not (reference.drew_in_python or _is_steered_by_chance(ledger)):
        return
    ledger.other_data = "other random numbers"
    sizes = list(filter(runner.can_afford, sorted({reference.size, ledger.sizes.first})))
    sites, tosses = {call.site for call in reference.calls}, set(_tosses(reference))
    quiet, spent = 0, 0.0
    for seed in range(1, policy.most_seeds + 1):
        traces = [ledger.enter(runner.run(Case(size, seed=seed))).trace for size in sizes]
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
    ledger.other_data = ""
    _doubt_other_sizes(ledger)


def _doubt_other_sizes(ledger: Ledger) -> None:
    """If chance alone fails a size that worked, it may fail any."""
    if ledger.runner.cover(ledger.reference).symptom:
        return
    if any(cover.symptom for cover in ledger.covers if cover.case.seed and cover.size == ledger.reference.size):
        reason = f"batch {ledger.reference.size} fails with some random numbers, and so may any size"
        ledger.undecided.append((ledger.sizes, reason))


def _is_steered_by_chance(ledger: Ledger) -> bool:
    if not ledger.reference.reads:
        return False
    for read in ledger.runner.cover(ledger.reference).reads[: ledger.policy.draws_looked_at]:
        for call in read.ancestors()[: ledger.policy.draw_depth]:
            if call.name == "uniform_" or (not call.inputs and "rand" in call.name):
                return True
    return False


def _tosses(trace: Trace) -> Iterator[_Toss]:
    for read in trace.reads:
        comparison = read.inputs[0].source if read.inputs else None
        if isinstance(read.result, bool) and comparison and _is_a_coin(comparison):
            yield _Toss(read.location, trace.size, read.result)


def _is_a_coin(comparison: Call) -> bool:
    """With odds of 0 or 1, which is how LayerDrop is turned off, there is no other side to wait for."""
    if ops.plain_name(comparison.name) not in ops.ORDER_COMPARISONS:
        return False
    draw, odds = comparison.inputs[0].source, comparison.argument(1, "other")
    return draw is not None and draw.name == "rand" and isinstance(odds, float) and 0 < odds < 1
