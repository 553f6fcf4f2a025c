"""Add up what each rank has counted of an evaluation, and report samples that are left out or counted twice."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from ...contract.loader import Coverage
from ..account import Account
from ..ranks import worlds
from . import findings
from .figures_in_text import figures_of
from .records import Cuts, Evaluation
from .reruns import Reruns, why_not_comparable

if TYPE_CHECKING:
    from ...report.model import Finding


def findings_of(accounts: Sequence[Account], reruns: Reruns | None) -> Iterator[Finding]:
    """There are `reruns` if the script has reached its end. If not, a rank may have had no time to count."""
    for ranks in worlds.by_world(account for account in accounts if findings.EVALUATION in account.explanations):
        lanes, size = _first_of_each_lane(ranks), max(ranks[0].ranks, 1)
        for name, passes in lanes.items():
            coverage = _coverage(passes, size) if reruns or len(passes) == size else None
            if coverage is None or not coverage.given or not coverage.matters:
                continue
            first, has_repeats = passes[0], coverage.given > coverage.samples
            if _counts_its_repeats(passes, reruns) if has_repeats else not _has_the_rest(coverage, name, lanes):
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
    return Coverage(samples, given, ranks, first.drops_batches)


def _counts_its_repeats(passes: Sequence[Evaluation], reruns: Reruns | None) -> bool:
    """Run the pass without them, and see whether a figure changes. Where that cannot be done, go by the source."""
    first = passes[0]
    if any(each.cuts_repeats for each in passes):
        return False
    shown = reruns.with_figures().get(first.key[0]) if reruns and first.is_padded_by_torch else None
    if reruns and shown and reruns.can_afford([shown]) and reruns.has_time_for(2):
        usual, without = (reruns.make([shown], cuts) for cuts in (Cuts.USUAL, Cuts.WITHOUT_REPEATS))
        if not why_not_comparable(shown.key, usual, without):
            return figures_of(usual) != figures_of(without)
    return not first.may_keep_ids_once


def _has_the_rest(coverage: Coverage, name: str, lanes: dict[str, list[Evaluation]]) -> bool:
    """Whether the script goes through the samples that are left out by other means."""
    missing = coverage.samples - coverage.given
    if any(each.rows_after in (1, missing) for each in lanes[name]):
        return True
    data, end = {each.data for each in lanes[name]}, lanes[name][0].steps.stop
    for other in (each for lane, passes in lanes.items() if lane != name for each in passes):
        is_of_the_rest = other.data in data and other.given < coverage.given and other.given * coverage.ranks >= missing
        if is_of_the_rest or (other.steps.start == end and other.given == missing):
            return True
    return False
