"""What a sweep has settled so far. Each strategy adds to it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from ..contract.cover import Cover, Failure
from ..contract.records import Case, Symptom, Trace
from ..sizes import SizeSet, union
from .runner import Runner


class Hidden(NamedTuple):
    """A failure that a cover's own run did not show."""

    trace: Trace
    symptom: Symptom
    sizes: SizeSet
    inferred: bool


class Ledger:
    def __init__(self, runner: Runner, sizes: SizeSet) -> None:
        self.runner, self.sizes, self.clock = runner, sizes, runner.clock
        self.program, self.policy, self.example = runner.program, runner.policy, runner.program.example
        self.by_trace: dict[Trace, Cover] = {}
        self.undecided: list[tuple[SizeSet, str]] = []
        self.other_data = ""  # names the rows or seeds that are being tried, which may fail at any size
        self.inferred = SizeSet()  # shapes speak for these, but not for every value in their runs
        self.hidden: list[Hidden] = []
        self.later_failures: list[Failure] = []  # see Sweep
        self.followed_by_inference = SizeSet()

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

    def run(self, size: int, thorough: bool = False, brief: bool = False, timed: bool = True) -> Cover:
        return self.enter(self.runner.run(Case(size), thorough, brief, timed))

    def left(self) -> SizeSet:
        return self.sizes - union(cover.sizes for cover in self.by_trace.values())

    def really_run(self) -> SizeSet:
        return SizeSet(cover.size for cover in self.covers if cover.real and cover.case == Case(cover.size))

    def unshown(self) -> SizeSet:
        """What is undecided if the sweep stops here. Where it had other data yet to try, that is every size."""
        if self.other_data:
            return self.sizes
        return self.sizes - union(cover.sizes for cover in self.covers if cover.real or cover.symptom)

    def hidden_failures(self) -> list[Failure]:
        """At the sizes that no real run speaks for."""
        found = [(entry, entry.sizes - self.really_run()) for entry in self.hidden]
        return [self.by_trace[h.trace].failure_of(h.symptom, sizes, h.inferred) for h, sizes in found if sizes]

    def give_up(self, reason: str) -> None:
        self.undecided.append((self.left(), reason))


def label(cover: Cover) -> Hashable:
    """None if the run works; otherwise what tells its failure from others."""
    symptom = cover.symptom
    return symptom and (symptom.kind, symptom.location, symptom.site.module)
