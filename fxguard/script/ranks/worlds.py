"""Sum up the ranks of a world as one process, for a report that has one timeline."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..account import Account, Lane, Spans


def by_world(accounts: Iterable[Account]) -> list[list[Account]]:
    """Return the ranks of each world, in their order. A process that is no rank stands alone."""
    groups: dict[object, list[Account]] = {}
    for account in accounts:
        groups.setdefault(account.world or (account.pid, account.started), []).append(account)
    return [sorted(group, key=lambda account: account.rank) for group in groups.values()]


def as_single_processes(accounts: Iterable[Account]) -> list[Account]:
    """Return the accounts in their order, with one in place of each world's."""
    return list(map(_united, by_world(accounts)))


def _united(ranks: list[Account]) -> Account:
    """It has the steps of the rank that has made most, and the samples that any has read."""
    lead = max(ranks, key=lambda account: account.steps)
    own = {lane.name: lane for lane in lead.lanes}
    lanes = []
    for name in dict.fromkeys(lane.name for account in (lead, *ranks) for lane in account.lanes):
        alike = [lane for account in ranks for lane in account.lanes if lane.name == name]
        lanes.append(_with_samples(own.get(name) or replace(alike[0], steps=0, spans=Spans()), alike))
    return replace(lead, lanes=lanes, devices={device for account in ranks for device in account.devices})


def _with_samples(lane: Lane, alike: list[Lane]) -> Lane:
    """Ranks that share no sampler may have the same samples or their own, and those are counted for each."""
    if len(alike) == 1 or not lane.passes:
        return lane
    read = sum(each.samples_read for each in alike)
    lane = replace(lane, batches_not_run=sum(each.batches_not_run for each in alike))
    if lane.is_shared:
        return replace(lane, samples_read=min(read, lane.samples or read))
    counts = [each.samples for each in alike if each.samples is not None]
    samples = sum(counts) if len(counts) == len(alike) else None
    return replace(lane, name=f"{lane.name} on {len(alike)} ranks", samples=samples, samples_read=read)
