"""Sweep, apply the rules, repair, and sweep again: one failure hides the next."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..contract.cover import Failure
from ..contract.points import Points, union_of
from ..contract.records import Trace
from ..core import private
from ..emit import plan
from ..emit.emit import Graphs
from ..emit.interpreter import why_untested
from ..errors import ExampleRejected, describe
from ..grid import spell
from ..isolate.machine import DeviceLost
from ..repair import Repair, Site
from ..sizes import SizeSet, union
from ..source.acceptances import Acceptance
from ..sweep.entries import Unknown
from ..sweep.result import Sweep
from ..sweep.runner import Runner
from ..sweep.strategies.example import Rejected
from ..sweep.study import open_studies
from ..sweep.sweep import failing_everywhere, sweep_batch, sweep_grid
from .accepting import Bypass
from .across import apply_rules_to_grid
from .claims import Claim, Key, apply_rules
from .job import Job
from .modes import doubt_about_mode, fails_for_any_input, is_for_training_alone
from .rejection import rejection_message, runs_on_fewer_ranks

_NO_TIME = "time ran out before it could be tried; raise time_limit"


@dataclass(frozen=True)
class Round:
    """What the sweeps and the rules have found in the model with the repairs of all earlier rounds."""

    sweeps: tuple[Sweep, ...]  # of the batch, one for each mode
    grids: tuple[Sweep, ...]  # one for each of those, where other axes are checked too
    claims: tuple[Claim, ...]
    undecided: tuple[Unknown, ...]  # batch sizes, as one replica sees them
    undecided_points: tuple[Unknown, ...]  # of the grid, as requested
    ran: SizeSet
    unchecked: tuple[str, ...]  # what rules could not look at

    @property
    def failing(self) -> SizeSet:
        return union(claim.sizes for claim in self.claims if not claim.fault.warning)

    @property
    def failing_points(self) -> Points:
        return union_of(claim.points for claim in self.claims if not claim.fault.warning)

    @property
    def failures(self) -> list[Failure]:
        return [failure for swept in (*self.sweeps, *self.grids) for failure in swept.failures]


@dataclass(frozen=True)
class Diagnosis:
    """All that is known of a job, from which its report is built."""

    job: Job
    rounds: tuple[Round, ...] = ()  # the first is of the original, the last has every repair
    plan: Mapping[Key, Repair] = field(default_factory=dict)
    withdrawn: Mapping[Key, str] = field(default_factory=dict)  # repairs that may not be made, and why
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()  # a rule's or fxguard's own, in any round; with one, no size is known to be safe
    doubts: tuple[str, ...] = ()  # other reasons for which no size is known to be safe
    lost: DeviceLost | None = None  # what ended the work early; there may then be no round at all
    graphs: Graphs | None = None  # how `transform` is to trace the model
    shapes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by a module's path and a node's name

    @property
    def claims(self) -> list[Claim]:
        return [claim for round_ in self.rounds for claim in round_.claims]

    @property
    def acceptances(self) -> list[Acceptance]:
        """Those that accept a claim."""
        return list(dict.fromkeys(acceptance for claim in self.claims for acceptance in claim.accepted))

    @property
    def repairs(self) -> list[tuple[Site, Repair]]:
        return [(site, repair) for (site, _), repair in self.plan.items()]

    @property
    def delivered(self) -> list[tuple[Site, Repair]]:
        return [(site, repair) for site, repair in self.repairs if can_be_delivered((site, type(repair)))]

    @property
    def looked_behind(self) -> list[Claim]:
        """The errors that are gone in the last round only by a repair that cannot be delivered."""
        repaired = [claim for claim in self.claims if claim.key in self.plan and not claim.fault.warning]
        return [claim for claim in repaired if claim.key and not can_be_delivered(claim.key)]


def can_be_delivered(key: Key) -> bool:
    """Whether a repair can go into the user's model. A bypass, or one in the step's code, is only tried."""
    site, kind = key
    return not site.is_outside and kind is not Bypass


def diagnose(job: Job, prove_again: bool, withdrawn: Mapping[Key, str] | None = None) -> Diagnosis:
    """Go through rounds until no new repair turns up, or until none could show anything more.

    With `prove_again`, each round proves all sizes again, rather than only those that failed. `withdrawn` has the
    repairs that may not be made, each with the reason.
    """
    diagnosis = Diagnosis(job, withdrawn=dict(withdrawn or {}), notes=job.notes, errors=job.errors)
    runners = [Runner(job.program(training)) for training in job.modes]
    try:
        while True:
            is_last = bool(diagnosis.rounds) and job.clock.left <= 0
            with job.clock.keeping_back(job.policy.rules_time_share):
                sweeps, doubts = _sweep_modes(job, runners, is_first=not diagnosis.rounds)
                grids = _sweep_grids(job, sweeps)
            failures = [failure for swept in (*sweeps, *grids) for failure in swept.failures]
            if broken := dict(_broken_repairs(diagnosis, failures)):
                return diagnose(job, prove_again, {**diagnosis.withdrawn, **broken})
            diagnosis = replace(diagnosis, doubts=(*diagnosis.doubts, *doubts))
            diagnosis, new = _with_round(diagnosis, sweeps, grids, is_last)
            if not new or not (prove_again or _may_hide_more(diagnosis.rounds[-1])):
                return diagnosis
            diagnosis = replace(diagnosis, plan={**diagnosis.plan, **new})
            repairs = [(site, repair) for (site, _), repair in new.items()]
            stale = _changed_by(new, diagnosis.rounds[-1])
            runners = [swept.runner.with_repairs(repairs, stale, keeps_proofs=not prove_again) for swept in sweeps]
    except DeviceLost as lost:
        return replace(diagnosis, lost=lost)


def _sweep_modes(job: Job, runners: list[Runner], is_first: bool) -> tuple[list[Sweep], list[str]]:
    """Sweep the batch in each mode. Returns the sweeps, and a doubt for a mode that the example may not suit."""
    if not is_first:
        return [_sweep_again(job, runner) for runner in runners], []
    try:
        first = sweep_batch(runners[0], job.batches, job.data)
    except Rejected as rejection:
        if runs_on_fewer_ranks(job, job.modes[0]):
            failing = failing_everywhere(runners[0], job.batches, rejection.cover)
            return [failing, *(_sweep_again(job, runner) for runner in runners[1:])], []
        raise ExampleRejected(rejection_message(job, job.modes[0], rejection.error)) from None
    if len(runners) == 1:
        return [first], []
    try:
        second = sweep_batch(runners[1], job.batches, job.data)
    except Rejected as rejection:
        if is_for_training_alone(job, first, [rejection.cover]):
            return [first], []
        if fails_for_any_input(job, rejection.error) or runs_on_fewer_ranks(job, job.modes[1]):
            return [first, failing_everywhere(runners[1], job.batches, rejection.cover)], []
        return [first], [doubt_about_mode(job, job.modes[1], rejection.error)]
    if is_for_training_alone(job, first, second.covers):  # a step that skips a batch of one runs there in any mode
        return [first], []
    return [first, second], []


def _sweep_again(job: Job, runner: Runner) -> Sweep:
    try:
        return sweep_batch(runner, job.batches, job.data)
    except Rejected as rejection:  # it has failed from the start, or a repair has broken it and will be withdrawn
        return failing_everywhere(runner, job.batches, rejection.cover)


def _sweep_grids(job: Job, sweeps: Sequence[Sweep]) -> list[Sweep]:
    if job.space is None:
        return []
    points, runnable = job.space.local(job.space.points), job.space.local(job.space.runnable)
    return [sweep_grid(swept, job.batches, points, runnable) for swept in sweeps]


def _may_hide_more(round_: Round) -> bool:
    """Whether a run of this round ended early, so that its repair may uncover another fault."""
    is_forced = any(claim.fault.run and claim.fault.run.case.force for claim in round_.claims)
    return bool(round_.failures) or is_forced


def _broken_repairs(diagnosis: Diagnosis, failures: Sequence[Failure]) -> Iterator[tuple[Key, str]]:
    """Yield each repair whose own code raised, with the reason to withdraw it. That is no failure of the model's."""
    for failure in failures:
        alike = [key for key in diagnosis.plan if key[1] is failure.raised_by]
        case, mode = failure.run.case, "train" if failure.run.trace.training else "eval"
        for key in [key for key in alike if key[0] == failure.site] or alike:
            yield key, f"at {spell(case.size, case.lengths)} in {mode} mode the repair raises {failure.message}"


def _with_round(
    diagnosis: Diagnosis, sweeps: Sequence[Sweep], grids: Sequence[Sweep], is_last: bool
) -> tuple[Diagnosis, dict[Key, Repair]]:
    """Apply the rules. Returns the diagnosis with one more round, and the repairs that can now be made.

    The round that begins after `time_limit` is the last, so that the time does not grow with the number of faults.
    """
    job = diagnosis.job
    studies = functools.partial(open_studies, sweeps, grids, job.batches, job.target, job.loader)
    results, undecided_points = apply_rules(job.rules, studies), tuple[Unknown, ...]()
    if job.space:
        results, undecided_points = apply_rules_to_grid(results, job.rules, studies, grids, job.space)
    results = replace(results, claims=tuple(_with_acceptances(job, claim) for claim in results.claims))
    in_place = {*diagnosis.plan, *job.installed}
    claims, new = [], dict[Key, Repair]()
    wanted = {claim.key: claim.fault.repair for claim in results.claims if claim.key and claim.key not in in_place}
    offered = [(site, repair) for (site, _), repair in wanted.items() if repair]
    all_fit = len(offered) > 1 and plan.fits(job.subject, offered)
    for claim in results.claims:
        if claim.fault.warning and claim.key in in_place:
            continue  # a warning describes code that is still there when its repair is in place
        if claim.key and claim.fault.repair and claim.key not in in_place:
            obstacle = _NO_TIME if is_last else _obstacle(diagnosis, claim.key, claim.fault.repair, all_fit)
            claim = replace(claim, obstacle=obstacle)
            if not claim.obstacle:
                new.setdefault(claim.key, claim.fault.repair)  # type: ignore[arg-type]
        claims.append(claim)
    ran = union(swept.runner.ran for swept in sweeps)
    round_ = Round(
        sweeps=tuple(sweeps),
        grids=tuple(grids),
        claims=tuple(claims),
        undecided=results.undecided,
        undecided_points=undecided_points,
        ran=ran,
        unchecked=results.unchecked,
    )
    errors = tuple(dict.fromkeys((*diagnosis.errors, *results.errors)))
    return replace(diagnosis, rounds=(*diagnosis.rounds, round_), errors=errors), new


def _with_acceptances(job: Job, claim: Claim) -> Claim:
    """Return the claim with what accepts it. An accepted fault with no repair gets its bypass as one."""
    fault = claim.fault
    accepted = job.accepting.of(claim.rule, fault, job.module_at(fault.site)) if job.accepting else ()
    if accepted and fault.bypass and not fault.repair:
        fault = replace(fault, repair=Bypass(fault.bypass))
    return replace(claim, fault=fault, accepted=accepted)


def _obstacle(diagnosis: Diagnosis, key: Key, repair: Repair, is_known_to_fit: bool) -> str:
    """Return why a repair cannot be made, or nothing if it can."""
    if key in diagnosis.withdrawn:
        return f"withdrawn: {diagnosis.withdrawn[key]}"
    if reason := why_untested():
        return reason
    if diagnosis.job.has_replicas and not private.REPAIRING_REPLICAS.works:
        return private.REPAIRING_REPLICAS.account
    try:
        return "" if is_known_to_fit else plan.obstacle(diagnosis.job.subject, key[0], repair)
    except Exception as error:  # such as a repair that cannot be copied
        return f"installing it raises {describe(error)}"


def _changed_by(new: Mapping[Key, Repair], round_: Round) -> set[Trace]:
    """Return the traces that the new repairs may act in, and that must therefore be made again."""
    shown = {claim.fault.run.trace for claim in round_.claims if claim.fault.run and claim.key in new}
    return shown | {failure.run.trace for failure in round_.failures}
