"""Sweep, apply the rules, repair, and sweep again: one failure hides the next."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..contract.cover import Failure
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
from ..steps.stepper import is_outside
from ..sweep.grid.runner import PointRunner
from ..sweep.grid.sweep import GridSweep, sweep_grid
from ..sweep.runner import Runner
from ..sweep.strategies.example import Rejected
from ..sweep.study import open_studies
from ..sweep.sweep import Sweep, failing_everywhere, sweep
from .accepting import Bypass
from .across import Reasons, apply_rules_to_grid
from .claims import Claim, Key, apply_rules
from .job import Job
from .rejection import rejection_message
from .space import Space

_NO_TIME = "time ran out before it could be tried; raise time_limit"


@dataclass(frozen=True)
class Round:
    sweeps: tuple[Sweep, ...]  # one for each mode
    claims: tuple[Claim, ...]
    undecided: tuple[tuple[SizeSet, str], ...]  # in sizes that one replica sees
    ran: SizeSet
    unchecked: tuple[str, ...] = ()  # what rules could not look at
    grids: tuple[GridSweep, ...] = ()  # one for each sweep, where other axes are checked too
    undecided_points: Reasons = ()  # as requested

    @property
    def failing(self) -> SizeSet:
        return union(claim.sizes for claim in self.claims if not claim.fault.warning)

    @property
    def failing_points(self) -> SizeSet:
        return union(claim.points for claim in self.claims if not claim.fault.warning)


@dataclass(frozen=True)
class Diagnosis:
    job: Job
    rounds: tuple[Round, ...] = ()  # the first is of the original, the last has every repair
    plan: Mapping[Key, Repair] = field(default_factory=dict)
    withdrawn: Mapping[Key, str] = field(default_factory=dict)  # repairs that may not be made, and why
    notes: tuple[str, ...] = ()
    errors: tuple[str, ...] = ()  # a rule's or fxguard's own, in any round; with one, no size is known to be safe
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
    """A bypass, and a repair in a step's free functions, serve only to see what lies behind their faults."""
    site, kind = key
    return not is_outside(site) and kind is not Bypass


def diagnose(job: Job, prove_again: bool, withdrawn: Mapping[Key, str] | None = None) -> Diagnosis:
    """With `prove_again`, each round proves all sizes again, rather than only those that failed."""
    diagnosis = Diagnosis(job, withdrawn=dict(withdrawn or {}), notes=job.notes, errors=job.errors)
    runners = [Runner(job.program(training)) for training in job.modes]
    earlier: dict[bool, PointRunner] = {}
    try:
        while True:
            is_last = bool(diagnosis.rounds) and job.clock.left <= 0
            with job.clock.keeping_back(job.policy.rules_time_share):
                sweeps, notes = _sweep_modes(job, runners, is_first=not diagnosis.rounds)
                grids = [_sweep_grid(job.space, swept, earlier) for swept in sweeps] if job.space else []
            failures = [failure for swept in sweeps for failure in swept.failures]
            failures += [failure for grid in grids for failure in grid.failures]
            if broken := dict(_broken_repairs(diagnosis, failures)):
                return diagnose(job, prove_again, {**diagnosis.withdrawn, **broken})
            diagnosis = replace(diagnosis, notes=(*diagnosis.notes, *notes))
            diagnosis, new = _with_round(diagnosis, sweeps, grids, is_last)
            claims = diagnosis.rounds[-1].claims
            shown_by = [claim.fault.run for claim in claims if claim.fault.run]
            hides_more = bool(failures) or any(run.case.force for run in shown_by)
            if not new or not (prove_again or hides_more):
                return diagnosis
            diagnosis = replace(diagnosis, plan={**diagnosis.plan, **new})
            runners = [_next_runner(swept, claims, new, prove_again) for swept in sweeps]
            for grid, runner in zip(grids, runners, strict=False):
                earlier[runner.program.training] = _next_point_runner(grid, runner, claims, new, prove_again)
    except DeviceLost as lost:
        return replace(diagnosis, lost=lost)


def _sweep_modes(job: Job, runners: list[Runner], is_first: bool) -> tuple[list[Sweep], list[str]]:
    """A sweep for each mode that can run, and a note for each that cannot."""
    sweeps, notes = [], []
    for runner in runners:
        required = is_first and runner is runners[0]
        try:
            sweeps.append(sweep(runner, job.batches, job.data))
        except Rejected as rejection:
            error = rejection.cover.trace.error
            assert error is not None
            if required:
                raise ExampleRejected(rejection_message(job, runner.program.training, error)) from None
            if is_first:
                mode = "training" if runner.program.training else "eval"
                notes.append(f"Not checked in {mode} mode, which cannot run on this example: {error.message}")
            else:  # a repair has broken the example, and will be withdrawn
                sweeps.append(failing_everywhere(runner, rejection.cover, job.batches.local))
    return sweeps, notes


def _sweep_grid(space: Space, line: Sweep, runners: Mapping[bool, PointRunner]) -> GridSweep:
    runner = runners.get(line.training) or PointRunner(line.runner, space.local_grid, space.local(space.runnable))
    return sweep_grid(runner, line, space.local(space.points))


def _broken_repairs(diagnosis: Diagnosis, failures: Sequence[Failure]) -> Iterator[tuple[Key, str]]:
    """The repairs whose own code raised. That is no failure of the model's."""
    for failure in failures:
        alike = [key for key in diagnosis.plan if key[1] is failure.raised_by]
        case, mode = failure.run.case, "train" if failure.run.trace.training else "eval"
        for key in [key for key in alike if key[0] == failure.site] or alike:
            yield key, f"at {spell(case.size, case.lengths)} in {mode} mode the repair raises {failure.message}"


def _with_round(
    diagnosis: Diagnosis, sweeps: Sequence[Sweep], grids: Sequence[GridSweep], is_last: bool
) -> tuple[Diagnosis, dict[Key, Repair]]:
    """Apply the rules. Gives the diagnosis with one more round, and the repairs that can now be made.

    The round that begins after `time_limit` is the last, so that the time does not grow with the number of faults.
    """
    job = diagnosis.job
    studies = functools.partial(open_studies, sweeps, grids, job.batches, job.target)
    results, undecided_points = apply_rules(job.rules, studies), Reasons()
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
        tuple(sweeps), tuple(claims), results.undecided, ran, results.unchecked, tuple(grids), undecided_points
    )
    errors = tuple(dict.fromkeys((*diagnosis.errors, *results.errors)))
    return replace(diagnosis, rounds=(*diagnosis.rounds, round_), errors=errors), new


def _with_acceptances(job: Job, claim: Claim) -> Claim:
    fault = claim.fault
    accepted = job.accepting.of(claim.rule, fault, job.module_at(fault.site)) if job.accepting else ()
    if accepted and fault.bypass and not fault.repair:
        fault = replace(fault, repair=Bypass(fault.bypass))
    return replace(claim, fault=fault, accepted=accepted)


def _obstacle(diagnosis: Diagnosis, key: Key, repair: Repair, is_known_to_fit: bool) -> str:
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


def _next_runner(swept: Sweep, claims: Sequence[Claim], new: Mapping[Key, Repair], prove_again: bool) -> Runner:
    runner = swept.runner
    stale = _changed(swept.failures, claims, new)
    is_exact = all(repair.exact for repair in new.values())
    if prove_again or not is_exact:
        stale.update(runner.symbolic)
    if not is_exact:
        stale.update(runner.evidence())
    return runner.with_repairs([(site, repair) for (site, _), repair in new.items()], stale)


def _next_point_runner(
    grid: GridSweep, line: Runner, claims: Sequence[Claim], new: Mapping[Key, Repair], prove_again: bool
) -> PointRunner:
    if not all(repair.exact for repair in new.values()):
        return PointRunner(line, grid.runner.grid, grid.runner.runnable)
    return grid.runner.with_repairs(line, _changed(grid.failures, claims, new), keeps_proofs=not prove_again)


def _changed(failures: Sequence[Failure], claims: Sequence[Claim], new: Mapping[Key, Repair]) -> set[Trace]:
    """The traces that the new repairs may act in."""
    shown = {claim.fault.run.trace for claim in claims if claim.fault.run and claim.key in new}
    return shown | {failure.run.trace for failure in failures}
