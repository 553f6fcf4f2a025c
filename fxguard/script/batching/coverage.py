"""Add up what each rank has counted of an evaluation, and report samples that are left out or counted twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ...contract.loader import Coverage
from ..account import Account
from . import findings
from .records import Evaluation

if TYPE_CHECKING:
    from ...report.model import Finding


def findings_of(accounts: Sequence[Account], has_finished: bool) -> Iterator[Finding]:
    worlds: dict[object, list[Account]] = {}
    for account in accounts:
        if findings.EVALUATION in account.explanations:
            worlds.setdefault(account.world or account.pid, []).append(account)
    for ranks in worlds.values():
        lanes = _first_of_each_lane(ranks)
        for name, passes in lanes.items():
            first, size = passes[0], max(ranks[0].ranks, 1)
            coverage = _coverage(passes, size) if has_finished or len(passes) == size else None
            if coverage and coverage.given and coverage.matters and not _is_made_up_for(coverage, name, lanes, ranks):
                fields = {"suggestion": coverage.suggestion, "surfaces": first.loop, "module": name}
                yield findings.warning(findings.EVALUATION, first.built, coverage.message, first.moment, **fields)


def _first_of_each_lane(ranks: Sequence[Account]) -> dict[str, list[Evaluation]]:
    """Return each lane's first evaluation, on each rank that has one."""
    lanes: dict[str, list[Evaluation]] = {}
    for account in ranks:
        firsts = {name: each for (name, _), each in reversed(account.batching.evaluations.items())}
        for name, evaluation in reversed(firsts.items()):
            lanes.setdefault(name, []).append(evaluation)
    return lanes


def _coverage(passes: Sequence[Evaluation], ranks: int) -> Coverage | None:
    first, whole = passes[0], passes[0].data[1]
    if first.samples is None:
        return None
    samples, given = first.samples, sum(each.given for each in passes)
    shares = sum(each.samples or 0 for each in passes)
    if not first.is_shared and len(passes) > 1 and abs(shares - whole) < ranks <= samples < whole:
        samples = whole  # the script has shared the samples out by itself
    elif not first.is_shared:
        given, ranks = first.given, 1
    is_at_the_edge = abs(given - samples) < max(first.batch_size, 1) * ranks
    if (first.has_own_sampler and not is_at_the_edge) or (given > samples and ranks == 1):
        return None
    return Coverage(samples, given, first.batch_size, ranks, first.drops_batches)


def _is_made_up_for(
    coverage: Coverage, name: str, lanes: dict[str, list[Evaluation]], ranks: Sequence[Account]
) -> bool:
    """Whether the script cuts the repeats, or goes through the rest of the same data by other means."""
    if coverage.given > coverage.samples:
        return any(each.cuts_repeats for each in lanes[name])
    missing = coverage.samples - coverage.given
    if any(each.rows_after in (1, missing) for each in lanes[name]):
        return True
    data, end = {each.data for each in lanes[name]}, lanes[name][0].steps.stop
    for other in (each for lane, passes in lanes.items() if lane != name for each in passes):
        is_of_the_rest = other.data in data and other.given < coverage.given and other.given * len(ranks) >= missing
        if is_of_the_rest or (other.steps.start == end and other.given == missing):
            return True
    return False
