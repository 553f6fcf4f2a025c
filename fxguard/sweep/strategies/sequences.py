"""Run steps one after another on one copy, where a step leaves something that the next may depend on."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ...batches import Batches, Runs, steps_in
from ...contract.cover import Basis, Cover
from ...contract.records import Call, Case, Kind, Symptom
from ...core import tree
from ...repair import Site
from ...sizes import SizeSet, union
from ...steps.stepper import Stepper
from ..ledger import Ledger, label
from ..pattern import UNKNOWN, Effort, Probe, find_pattern
from ..state.classify import Survey, survey
from ..state.simulate import End, Walked, walk
from .samples import Trial

_NOT_FOLLOWED = "the state that steps leave for each other neither failed nor repeated within the steps that were run"
_MOST_STEPS = 8  # of an epoch, that are run with backward


def follow_state(ledger: Ledger, batches: Batches, lengths: Sequence[Trial]) -> None:
    """`lengths` are batches with a loader's longest and shortest samples."""
    if not ledger.reference.changed_state:
        return
    ledger.other_data = "sequences of steps"
    _excuse_sizes_that_never_come_first(ledger, batches.runs)
    failing = union(cover.failure.sizes for cover in ledger.covers if cover.failure)
    sizes = ledger.sizes - failing - union(sizes for sizes, _ in ledger.undecided)
    follower = _Follower(ledger, sizes, batches)
    runs = tuple(run for run in batches.runs if run[0] in sizes)
    if sizes and follower.may_matter():
        if runs:
            follower.follow_epochs(runs, is_whole=runs == batches.runs)
        else:
            follower.follow_each_size()
    if sizes and not ledger.later_failures:
        follower.follow_lengths(runs[0][0] if runs else sizes.up_to(ledger.reference.size).last, lengths)
    ledger.other_data = ""


def _excuse_sizes_that_never_come_first(ledger: Ledger, runs: Runs) -> None:
    """A layer that sets itself up from its first batch may fail on one row, and a job never starts with its last."""
    runner, first = ledger.runner, runs[0][0] if runs else 0
    for size in {size for size, _ in runs} - {first}:
        covers = [cover for cover in ledger.covers if cover.failure and size in cover.failure.sizes]
        if not covers or not (runner.can_run(first) and runner.can_run(size)):
            continue
        for cover in covers:
            assert cover.failure is not None
            case = replace(cover.case, before=(first,)) if cover.size == size else Case(size, before=(first,))
            if not cover.real or cover.failure.kind is Kind.LOADER:
                continue
            later = runner.trial(case, ())
            doubt = _doubt_about_any_second_step(ledger, later, first) if later.symptom else ""
            if doubt or not later.symptom:
                ledger.enter(cover, fails_at=cover.failure.sizes - [size])
            if doubt:
                ledger.undecided.append((SizeSet([size]), doubt))


def _doubt_about_any_second_step(ledger: Ledger, later: Cover, first: int) -> str:
    """A short batch is told that it comes last, so it may fail only as a full one would after the first step."""
    doubt = _doubt(ledger, later)
    return doubt if doubt and label(ledger.runner.trial(Case(first, before=(first,)), ())) == label(later) else ""


def _doubt(ledger: Ledger, cover: Cover) -> str:
    """Why the failure of a later step may come from the parts of a job that runs leave out. Or nothing."""
    subject, symptom = ledger.program.model, cover.symptom
    if not isinstance(subject, Stepper) or symptom is None:
        return ""
    steps, state = len(cover.case.before), ledger.reference.changed_state
    excuse = subject.step.excuse(subject.model, ledger.program.training, symptom, steps, state)
    return excuse and f"a later step fails at {symptom.location} ({symptom.message}), but {excuse}"


class _Follower:
    def __init__(self, ledger: Ledger, sizes: SizeSet, batches: Batches) -> None:
        """`sizes` are those at which one step works."""
        self.ledger, self.runner, self.policy = ledger, ledger.runner, ledger.policy
        self.sizes, self.batches = sizes, batches
        self.sequences: dict[tuple[int, ...], Cover] = {}
        self.shown: dict[Hashable, list[Cover]] = {}  # the sequences that fail, by their labels
        self.inferred = SizeSet()
        self.cost = 0.0

    @cached_property
    def survey(self) -> Survey:
        return survey(self.ledger.program, self.ledger.reference.size)

    @cached_property
    def most_steps(self) -> int:
        limits, subject = [self.policy.horizon, self.batches.most_steps], self.ledger.program.model
        state = [name for name, _ in self.survey.cursors] or self.ledger.reference.changed_state
        if isinstance(subject, Stepper) and subject.step.resets_each_epoch(
            subject.model, self.ledger.program.training, state
        ):
            limits.append(steps_in(self.batches.runs))
        return min(filter(None, limits))

    def may_matter(self) -> bool:
        """A first look, at small sizes. Most state turns out to be a count, or a result that is kept for a plot."""
        usual = self.ledger.reference.size
        others = {self.policy.second_size(usual), *({1} & self.sizes), *self.largest_affordable()} - {usual}
        others = {size for size in others if self.runner.can_run(size) and not self.runner.run(Case(size)).symptom}
        pairs = [(usual, size) for size in (usual, *sorted(others))] + [(size, usual) for size in sorted(others)[:1]]
        return any(self.run(pair).symptom for pair in pairs) or not self.survey.is_still

    def largest_affordable(self) -> SizeSet:
        largest = self.runner.largest_within(self.policy.optional_bytes, self.policy.optional_size)
        return SizeSet(filter(None, [self.sizes.up_to(largest).last]))

    def run(self, sizes: Sequence[int]) -> Cover:
        """Each step with its backward."""
        if tuple(sizes) not in self.sequences:
            cover = self.runner.trial(Case(sizes[-1], before=tuple(sizes[:-1])), ())
            symptom = cover.symptom
            if symptom is None or symptom.kind is Kind.STATE:  # a later step may well write to what the first made
                symptom = self.stale_rows(cover)
            self.sequences[tuple(sizes)] = replace(cover, symptom=symptom)
            self.cost += cover.trace.cost * len(sizes)
        return self.sequences[tuple(sizes)]

    def stale_rows(self, cover: Cover) -> Symptom | None:
        """Kept rows broadcast against a single new one, and the output then has the last batch's size."""
        size, earlier = cover.size, set(cover.case.before) - {cover.size}
        for path, value in cover.trace.results.items():
            fresh = self.runner.run(Case(size)).trace.results.get(path) if earlier & set(value.shape) else None
            if fresh and fresh.rank == value.rank and size in fresh.shape:
                rows = value.shape[fresh.shape.index(size)]
                if rows in earlier:
                    message = (
                        f"{tree.spell('output', path)} has {rows} rows for a batch of {size}, and nothing is raised"
                    )
                    call = next((c for c in cover.trace.calls if _widens(c, size, rows)), value.source)
                    site, location = (call.site, call.location) if call else (Site(""), self.ledger.program.location())
                    return Symptom(Kind.SHAPE, message, site, location, call, call.inputs if call else ())
        return None

    def walk(self, runs: Runs, patience: float) -> Walked:
        if self.survey.is_still:
            return Walked(End.WORKS, 0.0)
        walked = walk(self.ledger.program, self.survey, runs, self.most_steps, patience)
        self.cost += walked.cost
        return walked

    def follow_epochs(self, runs: Runs, is_whole: bool) -> None:
        """Unless `is_whole`, sizes that fail by themselves are left out, so the steps' numbers are not the job's."""
        sizes = SizeSet(size for size, _ in runs)
        if not all(map(self.runner.can_run, sizes)):
            self.ledger.undecided.append((sizes, "steps leave state for each other, and are too large to run here"))
            return
        walked = self.walk(runs, self.policy.epoch_patience)
        failures = [(_cover_of(walked), len(walked.trace.case.before))] if walked.trace else []
        for steps, position in _openings(runs):
            if position < (failures[0][1] if failures else self.most_steps) and self.run(steps).symptom:
                failures.insert(0, (self.run(steps), position))
        for cover, position in failures[:1]:
            epoch, step = divmod(position, steps_in(runs))
            when = f"the run fails at step {step + 1:,} of epoch {epoch + 1:,}" if is_whole else ""
            self.enter(cover, SizeSet([cover.size]), when)
        if walked.end is End.INFERRED and not failures:
            self.ledger.followed_by_inference = sizes
        if walked.end is End.UNDECIDED and not failures:
            self.ledger.undecided.append((sizes, _NOT_FOLLOWED))

    def follow_lengths(self, first: int, trials: Sequence[Trial]) -> None:
        """A cache may be sized by the length of the first batch too."""
        if not first or not self.runner.can_run(first):
            return
        for case, sizes in trials:
            if sizes & self.sizes and case in self.runner.real and not self.runner.run(case).symptom:
                cover = self.runner.trial(replace(case, before=(first,)), ())
                if cover.symptom and cover.symptom.kind is not Kind.STATE:
                    self.enter(cover, sizes & self.sizes, case.note)

    def follow_each_size(self) -> None:
        """Any size may follow any other."""
        policy, sizes = self.policy, self.sizes
        largest = self.runner.largest_to_probe()
        effort = Effort(largest, policy.shown_at, policy.sequence_probe_cost, policy.sequence_every_size_cost)
        pattern = find_pattern(sizes, self.probe, effort, policy, self.ledger.clock)
        for outcome, covers in self.shown.items():
            if failing := pattern.labelled(outcome, sizes):
                self.enter(min(covers, key=lambda cover: (cover.size not in sizes, len(cover.case.before))), failing)
        unknown = pattern.labelled(UNKNOWN, sizes)
        reason = "time ran out for sequences of steps; raise time_limit" if pattern.cut_short else _NOT_FOLLOWED
        self.ledger.undecided.append((unknown, reason))
        self.ledger.followed_by_inference = (self.inferred | sizes - pattern.probes) & sizes - unknown
        if not self.ledger.later_failures and not pattern.cut_short and len(self.partners) > 1:
            short, full = self.partners[-1], self.partners[0]
            walked = self.walk(((short, 1), (full, self.most_steps)), policy.size_patience)
            if walked.trace:
                self.enter(_cover_of(walked), SizeSet([walked.trace.size]))

    @cached_property
    def partners(self) -> list[int]:
        """A full batch and a short one, to come before each size."""
        full = self.sizes.up_to(self.ledger.reference.size).last or self.sizes.first
        others = self.sizes - [full]
        short = others.up_to(full).last or others.first
        return sorted((size for size in (full, short) if size and self.runner.can_run(size)), reverse=True)

    def probe(self, size: int) -> Probe:
        start, end = self.cost, End.WORKS
        if size not in self.sizes and self.runner.run(Case(size)).symptom:
            return Probe(UNKNOWN, 0.0)
        pairs = (self.run((first, size)) for first in dict.fromkeys((size, *self.partners)))
        failed = next((cover for cover in pairs if cover.symptom), None)
        if failed is None:
            walked = self.walk(((size, self.most_steps),), self.policy.size_patience)
            failed, end = _cover_of(walked) if walked.trace else None, walked.end
        if failed is not None:
            self.shown.setdefault(label(failed), []).append(failed)
            return Probe(label(failed), self.cost - start)
        self.inferred |= [size] if end is End.INFERRED else []
        return Probe(UNKNOWN if end is End.UNDECIDED else None, self.cost - start)

    def enter(self, cover: Cover, sizes: SizeSet, when: str = "") -> None:
        """A sequence that leaps have found is run step by step, if that is affordable."""
        steps = (*cover.case.before, cover.size)
        if cover.inferred and cover.trace.cost * len(steps) <= self.policy.sequence_rerun_cost:
            cover = self.run(steps)
        if cover.symptom is None:
            self.ledger.undecided.append((sizes, "a fault in the state between steps could not be made to recur"))
            return
        if doubt := _doubt(self.ledger, cover):
            self.ledger.undecided.append((sizes, doubt))
            return
        subject = self.ledger.program.model
        hidden = subject.step.own_state if isinstance(subject, Stepper) else ()
        leaves = tuple(name for name in self.ledger.reference.changed_state if not name.startswith(hidden))
        trace = replace(cover.trace, case=replace(cover.case, note=when), changed_state=leaves)
        entry = replace(cover, trace=trace, sizes=sizes)
        self.ledger.later_failures.append(entry.failure_of(cover.symptom, sizes, cover.inferred))


def _cover_of(walked: Walked) -> Cover:
    assert walked.trace is not None
    return Cover(walked.trace, SizeSet([walked.trace.size]), Basis.INFERRED, walked.trace.error)


def _widens(call: Call, size: int, rows: int) -> bool:
    return all(any(length in value.shape for value in call.inputs) for length in (size, rows))


def _openings(runs: Runs) -> Iterator[tuple[tuple[int, ...], int]]:
    """Short sequences in the job's own order, with repeats left out. Each has its last step's position in the job."""
    starts = [0, *itertools.accumulate(count for _, count in runs)]
    steps = [
        (size, start + n) for (size, count), start in zip(runs, starts, strict=False) for n in range(min(count, 2))
    ]
    opening = [*steps, (runs[0][0], starts[-1])][:_MOST_STEPS]
    for length in range(2, len(opening) + 1):
        yield tuple(size for size, _ in opening[:length]), opening[length - 1][1]
    for size, position in (min(steps), min(steps, key=lambda step: -step[0])):
        if (size, position) not in opening:
            yield (runs[0][0], size), position
