"""What a sweep has settled so far. Each strategy adds to it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

from ..contract.cover import Cover
from ..contract.records import Case, Trace
from ..sizes import SizeSet, union
from .clock import Clock
from .runner import Runner


class Ledger:
    def __init__(self, runner: Runner, sizes: SizeSet, clock: Clock) -> None:
        self.runner, self.sizes, self.clock = runner, sizes, clock
        self.program, self.policy, self.example = runner.program, runner.policy, runner.program.example
        self.by_trace: dict[Trace, Cover] = {}
        self.undecided: list[tuple[SizeSet, str]] = []

    @property
    def covers(self) -> list[Cover]:
        return list(self.by_trace.values())

    @property
    def reference(self) -> Trace:
        assert self.runner.reference is not None
        return self.runner.reference

    def enter(self, cover: Cover, sizes: Iterable[int] | None = None, **changes: Any) -> Cover:
        """Let a run speak for those of `sizes` that are asked for; by default, for its own."""
        entry = replace(cover, sizes=self.sizes & (cover.sizes if sizes is None else sizes), **changes)
        self.by_trace[cover.trace] = entry
        return entry

    def run(self, size: int, thorough: bool = False, brief: bool = False) -> Cover:
        return self.enter(self.runner.run(Case(size), thorough, brief))

    def left(self) -> SizeSet:
        return self.sizes - union(cover.sizes for cover in self.by_trace.values())

    def give_up(self, reason: str) -> None:
        self.undecided.append((self.left(), reason))


def label(cover: Cover) -> Hashable:
    """None if the run works; otherwise what tells its failure from others."""
    symptom = cover.symptom
    return symptom and (symptom.kind, symptom.location, symptom.site.module)
