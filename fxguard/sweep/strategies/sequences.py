"""Run steps one after another on one copy, where a step leaves something that the next may depend on.

Two kinds of fault need this. State that is sized by one batch, such as a hidden state, may not fit the next. And a
cursor, such as a queue's, may run off its end after many steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from ...batches import Runs, steps_in
from ...contract.cover import Basis, Cover
from ...contract.points import Points
from ...contract.records import Case, Kind, Symptom, Trace
from ...core.shortcuts import Declined
from ...sizes import SizeSet
from ...steps.stepper import Stepper
from ..entries import Entry, Inferred, LaterFailure, Unknown
from ..ledger import Known, label
from ..pattern import UNKNOWN, Effort, Probe, find_pattern
from ..runner import Runner
from ..state.classify import StateKinds, classify_state
from ..state.simulate import End, Simulated, simulate
from ..state.stale_rows import stale_rows
from .excuses import doubt_about_a_later_step
from .strategy import Strategy
from .trials import trials_of_lengths

_NOT_FOLLOWED = (
    "the state that steps leave for each other neither failed nor repeated within the steps that were run; "
    "fxguard dry-run takes all of them"
)
_MOST_STEPS = 8  # of an epoch, that are run with backward


def follow_state(runner: Runner, known: Known) -> Iterator[Entry]:
    """Follow the job's own order of sizes if that is known, and otherwise let any size follow any other."""
    sizes = (known.points - known.failing - known.undecided).sizes
    if not runner.reference.changed_state:
        yield Declined("a step leaves nothing that the next could read")
    elif known.batches.replicas > 1:
        yield Declined("each step has new replicas, which keep nothing that they rebind")
    elif not sizes:
        yield Declined("no size is known to work for one step")
    else:
        follower = _Follower(runner, known, sizes)
        runs = tuple(run for run in known.batches.runs if run[0] in sizes)
        if follower.may_matter():
            yield from follower.follow_epochs(runs) if runs else follower.follow_each_size()
        if not known.has_later_failures:
            yield from follower.follow_lengths(runs[0][0] if runs else sizes.up_to(runner.reference.size).last)


class _Follower:
    def __init__(self, runner: Runner, known: Known, sizes: SizeSet) -> None:
        """`sizes` are those at which one step works."""
        self.runner, self.known, self.policy, self.sizes = runner, known, runner.policy, sizes
        self.sequences: dict[tuple[int, ...], Cover] = {}
        self.failed: dict[Hashable, list[Cover]] = {}  # the sequences that fail, by their labels
        self.inferred = SizeSet()  # the probed sizes whose state was not followed until it repeats
        self.cost = 0.0

    @cached_property
    def kinds(self) -> StateKinds:
        return classify_state(self.runner.program, self.runner.reference.size)

    @cached_property
    def most_steps(self) -> int:
        """How far the state is followed: to the job's end, or to an epoch's if the job may reset it there."""
        program, batches = self.runner.program, self.known.batches
        limits, subject = [self.policy.horizon, batches.most_steps], program.model
        state = [name for name, _ in self.kinds.cursors] or self.runner.reference.changed_state
        if isinstance(subject, Stepper) and subject.step.resets_each_epoch(subject.model, program.training, state):
            limits.append(steps_in(batches.runs))
        return min(filter(None, limits))

    @cached_property
    def partners(self) -> list[int]:
        """A full batch and a short one, to come before each size."""
        full = self.sizes.up_to(self.runner.reference.size).last or self.sizes.first
        others = self.sizes - [full]
        short = others.up_to(full).last or others.first
        return sorted((size for size in (full, short) if size and self._can_run(size)), reverse=True)

    def may_matter(self) -> bool:
        """Take a first look, at a few sizes. Most state turns out to be a count, or a result kept for a plot."""
        runner, usual = self.runner, self.runner.reference.size
        affordable = runner.largest_within(self.policy.optional_bytes, self.policy.optional_size)
        wanted = {self.policy.second_size(usual), *({1} & self.sizes), self.sizes.up_to(affordable).last} - {usual, 0}
        others = sorted(size for size in wanted if self._can_run(size) and not runner.run(Case(size)).symptom)
        pairs = [(usual, size) for size in (usual, *others)] + [(size, usual) for size in others[:1]]
        return any(self._run(pair).symptom for pair in pairs) or not self.kinds.is_still

    def follow_epochs(self, runs: Runs) -> Iterator[Entry]:
        """Follow epochs of these steps to the first failure. Sizes that fail by themselves are not among them."""
        points = self.known.at(size for size, _ in runs)
        if not all(map(self.runner.can_run, points)):
            yield Unknown(points, "steps leave state for each other, and are too large to run here")
            return
        simulated = self._simulate(runs, self.policy.epoch_patience)
        failed = _cover_of(simulated.trace) if simulated.trace else None
        position = len(failed.case.before) if failed else self.most_steps
        for steps, last_step in _openings(runs):  # with backward, which a simulation mostly leaves out
            if last_step < position and self._run(steps).symptom:
                failed, position = self._run(steps), last_step
        if failed:
            epoch, step = divmod(position, steps_in(runs))
            is_the_jobs_order = runs == self.known.batches.runs
            when = f"the run fails at step {step + 1:,} of epoch {epoch + 1:,}" if is_the_jobs_order else ""
            yield self._outcome_of_failed(failed, SizeSet([failed.size]), when)
        elif simulated.end is End.INFERRED:
            yield Inferred(points, despite_runs=True)
        elif simulated.end is End.UNDECIDED:
            yield Unknown(points, _NOT_FOLLOWED)

    def follow_each_size(self) -> Iterator[Entry]:
        """Probe each size after itself and after its partners, and then try full batches after one short one."""
        policy, sizes, known = self.policy, self.sizes, self.known
        largest = self.runner.largest_to_probe()
        effort = Effort(largest, policy.shown_at, policy.sequence_probe_cost, policy.sequence_every_size_cost)
        pattern = find_pattern(sizes, self._probe, effort, policy, self.runner.clock)
        for outcome, covers in self.failed.items():
            if failing := pattern.labelled(outcome, sizes):
                shortest = min(covers, key=lambda cover: (cover.size not in sizes, len(cover.case.before)))
                yield self._outcome_of_failed(shortest, failing)
        unknown = pattern.labelled(UNKNOWN, sizes)
        reason = "time ran out for sequences of steps; raise time_limit" if pattern.cut_short else _NOT_FOLLOWED
        yield Unknown(known.at(unknown), reason)
        not_followed = (sizes & self.inferred) | (sizes - pattern.probes)
        yield Inferred(known.at(not_followed - unknown), despite_runs=True)
        if not known.has_later_failures and not pattern.cut_short and len(self.partners) > 1:
            full, short = self.partners
            if trace := self._simulate(((short, 1), (full, self.most_steps)), policy.size_patience).trace:
                yield self._outcome_of_failed(_cover_of(trace), SizeSet([trace.size]))

    def follow_lengths(self, first: int) -> Iterator[Entry]:
        """Run the longest and the shortest samples after a batch of `first`. A cache may be sized by its length."""
        if not first or not self._can_run(first):
            return
        for case, points in trials_of_lengths(self.runner, self.known):
            if sizes := points.sizes & self.sizes:
                cover = self.runner.trial(replace(case, before=(first,)))
                if cover.symptom and cover.symptom.kind is not Kind.STATE:
                    yield self._outcome_of_failed(cover, sizes, case.note)

    def _can_run(self, size: int) -> bool:
        return self.runner.can_run(Case(size))

    def _run(self, sizes: Sequence[int]) -> Cover:
        """Run steps of these sizes on one copy, each with its backward, and return the last one's run."""
        if tuple(sizes) not in self.sequences:
            cover = self.runner.trial(Case(sizes[-1], before=tuple(sizes[:-1])))
            symptom = cover.symptom
            if symptom is None or symptom.kind is Kind.STATE:  # a later step may well write to what the first made
                symptom = stale_rows(self.runner, cover)
            self.sequences[tuple(sizes)] = replace(cover, symptom=symptom)
            self.cost += cover.trace.cost * len(sizes)
        return self.sequences[tuple(sizes)]

    def _simulate(self, runs: Runs, patience: float) -> Simulated:
        if self.kinds.is_still:
            return Simulated(End.WORKS, 0.0)
        simulated = simulate(self.runner.program, self.kinds, runs, self.most_steps, patience)
        self.cost += simulated.cost
        return simulated

    def _probe(self, size: int) -> Probe:
        """Try one size after each partner, and then in a job that has no other size."""
        start, end = self.cost, End.WORKS
        if size not in self.sizes and self.runner.run(Case(size)).symptom:
            return Probe(UNKNOWN, 0.0)
        pairs = (self._run((first, size)) for first in dict.fromkeys((size, *self.partners)))
        failed = next((cover for cover in pairs if cover.symptom), None)
        if failed is None:
            end, _, trace = self._simulate(((size, self.most_steps),), self.policy.size_patience)
            failed = _cover_of(trace) if trace else None
        if failed is not None:
            self.failed.setdefault(label(failed), []).append(failed)
            return Probe(label(failed), self.cost - start)
        if end is End.INFERRED:
            self.inferred |= [size]
        return Probe(UNKNOWN if end is End.UNDECIDED else None, self.cost - start)

    def _outcome_of_failed(self, cover: Cover, sizes: SizeSet, when: str = "") -> LaterFailure | Unknown:
        """Return the entry for a sequence that has failed. One with skipped steps is first run whole if cheap."""
        steps, points = (*cover.case.before, cover.size), Points.of_sizes(sizes)
        if cover.inferred and cover.trace.cost * len(steps) <= self.policy.sequence_rerun_cost:
            cover = self._run(steps)
        if cover.symptom is None:
            return Unknown(points, "a fault in the state between steps could not be made to recur")
        if doubt := doubt_about_a_later_step(self.runner, cover):
            return Unknown(points, doubt)
        subject = self.runner.program.model
        ours = subject.step.own_state if isinstance(subject, Stepper) else ()
        state = tuple(name for name in self.runner.reference.changed_state if not name.startswith(ours))
        trace = replace(cover.trace, case=replace(cover.case, note=when), changed_state=state)
        counted_at = points.none if self._may_end_with_the_run(cover.symptom, len(cover.case.before)) else points
        return LaterFailure(
            replace(cover, trace=trace, points=points).failure_of(cover.symptom, counted_at, cover.inferred)
        )

    def _may_end_with_the_run(self, symptom: Symptom, steps: int) -> bool:
        """Whether a table of single numbers, such as rates, has lasted for whole epochs of a job of unknown length."""
        batches, call = self.known.batches, symptom.call
        if symptom.error_type is not IndexError or batches.most_steps or steps % (steps_in(batches.runs) or 1):
            return False
        if call is not None and (call.name != "__getitem__" or [each.shape for each in call.inputs] != [(steps,)]):
            return False
        return symptom.site.is_outside or (call is not None and bool(batches.runs))


def _cover_of(simulated: Trace) -> Cover:
    """Return the failing step of a simulation as a cover. It is inferred, since steps before it were skipped."""
    return Cover(simulated, Points.of_sizes([simulated.size]), Basis.INFERRED, simulated.error)


def _openings(runs: Runs) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield short sequences in the job's own order, without long repeats, each with its last step's position."""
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


STRATEGY = Strategy("sequences of steps", follow_state)
