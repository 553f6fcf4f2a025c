"""Make the finding for ranks that cannot go on, from what each has written into its account."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ...core.location import Location
from ...core.wording import counted, listed
from ..account import Account, Cause, Stop, Wait
from ..inside import plain_findings

_MOST_NAMED = 4
UNFINISHED_REDUCTION = "finished reduction"  # in the error of DistributedDataParallel's next forward


def stop_for(ranks: Sequence[Account]) -> Stop | None:
    """Return the stop for a world in which some rank waits in vain, unless another's failure is the whole cause."""
    waiting = [(account, account.wait) for account in ranks if account.wait]
    failed = [account for account in ranks if account.stop]
    if not waiting or not all(map(_fails_for_unused_weights, failed)):
        return None
    uneven = _uneven_loader(ranks) if any(wait.is_of_a_wrapper for _, wait in waiting) else None
    unequal = [(account, wait) for account, wait in waiting if wait.is_unequal]
    lead, wait = min(unequal or waiting, key=lambda pair: (pair[1].is_of_a_wrapper != bool(uneven), pair[0].rank))
    others = [other.lines[0] for _, other in waiting] + [each.stop.finding.location for each in failed if each.stop]
    elsewhere = next((line for line in others if line != wait.lines[0]), None)
    message = f"The ranks give unequal tensors to {wait.name}" if unequal else "The job hangs"
    finding = plain_findings.at(wait.lines[0], message, _places(ranks), wait.when, lead.step, elsewhere)
    built, suggestion = _cause(ranks, uneven, bool(unequal))
    return Stop(
        Cause.HANGS,
        step=lead.step,
        skipped=lead.skipped,
        plain=replace(finding, built=built, suggestion=suggestion),
        rank=lead.rank,
        waits_at=tuple(line for _, each in waiting for line in each.lines),
        is_by_lengths=bool(uneven),
    )


def _fails_for_unused_weights(account: Account) -> bool:
    stop = account.stop
    return bool(account.unused and stop and stop.plain and UNFINISHED_REDUCTION in stop.plain.error)


def _places(ranks: Sequence[Account]) -> str:
    """Say where each rank is. Ranks that are in the same place share a clause."""
    by_place: dict[tuple[str, str], list[int]] = {}
    for account in ranks:
        by_place.setdefault(_place(account), []).append(account.rank)
    clauses = []
    for (verb, place), numbers in by_place.items():
        subject = f"rank {numbers[0]} {verb}s" if len(numbers) == 1 else f"ranks {_spell(numbers)} {verb}"
        clauses.append(f"{subject} {place}")
    return "; ".join(clauses)


def _place(account: Account) -> tuple[str, str]:
    """Return a verb, and the rest of its clause."""
    wait: Wait | None = account.wait
    steps = f"after {counted(wait.training_steps if wait else account.training_steps, 'training step')}"
    if wait:
        given = f" with {wait.tensors}" if wait.is_unequal else ""
        return "wait", f"in {wait.name} at {wait.lines[0]}{given}, {steps}"
    if account.stop:
        return "raise", f"at {account.stop.finding.location}, {steps}"
    return "end", steps


def _spell(ranks: list[int]) -> str:
    """As in "0-2, 5"."""
    firsts = [rank for rank in ranks if rank - 1 not in ranks]
    lasts = [rank for rank in ranks if rank + 1 not in ranks]
    return ", ".join(
        f"{first}-{last}" if last > first else str(first) for first, last in zip(firsts, lasts, strict=True)
    )


def _by_rank(figures: Mapping[int, int]) -> str:
    """As in "45 on ranks 0-1, 50 on rank 2"."""
    by_figure: dict[int, list[int]] = {}
    for rank, figure in figures.items():
        by_figure.setdefault(figure, []).append(rank)
    parts = [f"{value:,} on rank{'s' * (len(own) > 1)} {_spell(own)}" for value, own in by_figure.items()]
    return listed(parts, _MOST_NAMED)


def _uneven_loader(ranks: Sequence[Account]) -> str | None:
    """Return the name of a training loader that has more batches on one rank than on another."""
    names = {lane.name: None for account in ranks for lane in account.lanes if lane.trains}
    for name in names:
        lengths = {lane.batches for account in ranks for lane in account.lanes if lane.name == name}
        if len(lengths - {None}) > 1:
            return name
    return None


def _cause(ranks: Sequence[Account], uneven: str | None, is_unequal: bool) -> tuple[Location | None, str]:
    """Return the line that builds what is to blame, if that is known, and what to do."""
    if account := next((each for each in ranks if each.unused), None):
        assert account.unused is not None
        names, line, built = account.unused
        what = f"on rank {account.rank}, the backward at {line} gives no gradient to {listed(names, _MOST_NAMED)}"
        return built, f"{what}: use them in every step, or pass find_unused_parameters=True to DistributedDataParallel"
    if is_unequal:
        return None, "pad the tensors to one size, drop the short last batch, or use all_gather_object"
    if uneven is None:
        return None, "have every rank make the same calls, in the same order"
    lanes = {
        each.rank: lane for each in ranks for lane in each.lanes if lane.name == uneven and lane.batches is not None
    }
    lengths = _by_rank({rank: lane.batches or 0 for rank, lane in lanes.items()})
    advice = "give each rank as many, or put the loop in `with model.join():`"
    return next(iter(lanes.values())).built, f"the batches of {uneven} are {lengths}: {advice}"
