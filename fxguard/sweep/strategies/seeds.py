"""Where a random number steers the code, as in LayerDrop, run a small size with other random numbers."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ...contract.records import Call, Case, Trace
from ...core import ops
from ...core.location import Location
from ...core.shortcuts import Declined
from ...isolate.draws import Stream, extreme_seeds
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
    """Run other seeds. If chance alone fails one size, it may fail any that did not meet the same numbers."""
    reference = runner.reference
    if known.fails_for_some_rows_everywhere:
        yield Declined("every size fails already")
    elif not reference.real or not (reference.drew_in_python or _is_steered_by_chance(runner)):
        yield Declined("no random number is seen to steer the code")
    else:
        yield from _run_other_seeds(runner, known)
        seeded = [cover for cover in known.covers if cover.case.seed]
        for failed in (cover for cover in seeded if cover.symptom and not runner.run(Case(cover.size)).symptom):
            tried = [cover.size for cover in seeded if cover.case.seed == failed.case.seed]
            doubtful = known.points if failed.size == reference.size else known.points - known.at(tried)
            yield Unknown(doubtful, f"batch {failed.size} fails with some random numbers, and so may any size")
            return


def _run_other_seeds(runner: Runner, known: Known) -> Iterator[Entry]:
    """Draw again until no new path turns up, and each coin has shown both its sides at each size.

    No trace shows a coin of Python's or numpy's, so those get the seeds that make their first draws extreme.
    """
    search, policy = _SeedSearch(runner, known), runner.policy
    for seed in range(1, policy.most_seeds + 1):
        yield from search.run(seed)
        if search.is_quiet and (search.has_both_sides or search.spent >= policy.coin_cost):
            break
    streams = {*runner.reference.streams, *([] if search.has_both_sides else [Stream.TORCH])}
    budget = search.spent + policy.extreme_seeds_cost
    for seed in (seed for stream in Stream if stream in streams for seed in extreme_seeds(stream)):
        if search.spent < budget:
            yield from search.run(seed)


class _SeedSearch:
    def __init__(self, runner: Runner, known: Known) -> None:
        self.runner, self.policy, reference = runner, runner.policy, runner.reference
        self.sizes = self._affordable({reference.size, known.sizes.first})
        few = known.sizes if len(known.sizes) <= self.policy.few_sizes else known.sizes & self.policy.spot_sizes
        self.other_sizes = self._affordable(set(few) - set(self.sizes))  # for a path that is new
        self.sites, self.tosses = {call.site for call in reference.calls}, set(_tosses(reference))
        self.spent, self.is_quiet = 0.0, False
        self._seeds_since_news = 0

    @property
    def has_both_sides(self) -> bool:
        return all(toss._replace(side=not toss.side) in self.tosses for toss in self.tosses)

    def run(self, seed: int) -> Iterator[Entry]:
        covers = [self.runner.run(Case(size, seed=seed)) for size in self.sizes]
        yield from covers
        traces = [cover.trace for cover in covers]
        new = {call.site for trace in traces for call in trace.calls} - self.sites
        self.sites |= new
        self.tosses |= {toss for trace in traces for toss in _tosses(trace)}
        cost = sum(trace.cost for trace in traces)
        is_costly = cost >= self.policy.seed_cost
        if new and not is_costly:
            yield from (self.runner.run(Case(size, seed=seed)) for size in self.other_sizes)
        self.spent += cost
        self._seeds_since_news = 0 if new else self._seeds_since_news + 1
        enough = self.policy.quiet_seeds_if_costly if is_costly else self.policy.quiet_seeds
        self.is_quiet = self._seeds_since_news >= enough

    def _affordable(self, sizes: set[int]) -> list[int]:
        return [size for size in sorted(sizes) if self.runner.can_afford(Case(size))]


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
