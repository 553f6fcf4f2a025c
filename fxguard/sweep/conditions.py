"""Find the sizes at which a rule's own condition holds. The sweep's patterns tell only where the model fails."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..contract.cover import Cover
from ..contract.records import At, Case
from ..isolate.machine import OutOfMemory, own_code
from ..sizes import SizeSet, union
from .pattern import UNKNOWN, Effort, Probe, find_pattern
from .runner import Runner


def sizes_where(
    runner: Runner, covers: Sequence[Cover], condition: Callable[[Cover, At], Any]
) -> tuple[SizeSet, SizeSet]:
    """Return the batch sizes at which the model works and the condition holds, and those at which that is not known.

    A proof answers for all its sizes at once. Sizes that a pattern speaks for are probed again, for this condition.
    """
    working = [cover for cover in covers if not cover.symptom and cover.sizes]
    whole = [cover for cover in working if cover.trace.calls and not cover.inferred]
    found = union(cover.where(lambda at: condition(cover, at)) for cover in whole)
    left = union(cover.sizes for cover in working) - union(cover.sizes for cover in whole)
    if not left:
        return found, left
    by_size = {cover.size: cover for cover in covers if cover.trace.calls and cover.case.is_plain}

    def probe(size: int) -> Probe:
        try:
            with own_code():
                cover = by_size.get(size) or runner.trial(Case(size))
        except OutOfMemory:
            return Probe(UNKNOWN, 0.0)
        return Probe(True if not cover.symptom and condition(cover, int) else None, cover.trace.cost)

    policy, largest = runner.policy, max(by_size, default=0)
    while largest > 1 and not (runner.program.is_meta or runner.can_run(Case(largest))):
        largest //= 2
    effort = Effort(largest, policy.shown_at, policy.probe_cost, policy.every_size_cost)
    pattern = find_pattern(left, probe, effort, policy, runner.clock)
    return found | pattern.labelled(True, left), pattern.labelled(UNKNOWN, left)
