"""Sweep, apply the rules, repair, and sweep again: one failure hides the next."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..contract.faults import Fault, Rule, UnknownFailure
from ..contract.records import Failure
from ..emit import plan
from ..errors import UsageError
from ..repair import Repair, Site
from ..run.machine import DeviceLost
from ..sizes import SizeSet, union
from ..sweep.runner import Runner
from ..sweep.study import Study
from ..sweep.survey import Clock
from ..sweep.sweep import Rejected, sweep
from .job import Job

Key = tuple[Site, type[Repair]]


@dataclass(eq=False)
class Found:
    """A fault, with the rule that found it and the mode it was found in."""

    rule: Rule
    fault: Fault
    training: bool
    sizes: SizeSet  # as requested, before any split over replicas
    obstacle: str = ""  # why its repair was not made

    @property
    def key(self) -> Key | None:
        return (self.fault.site, type(self.fault.repair)) if self.fault.repair else None


@dataclass
class Round:
    studies: list[Study]
    found: list[Found]

    @property
    def failing(self) -> SizeSet:
        return union(f.sizes for f in self.found if not f.fault.warning)


@dataclass
class Diagnosis:
    job: Job
    rounds: list[Round] = field(default_factory=list)  # the first is of the original, the last has every repair
    plan: dict[Key, Repair] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    lost: DeviceLost | None = None  # what ended the work early; there may then be no round at all

    @property
    def found(self) -> list[Found]:
        return [found for round_ in self.rounds for found in round_.found]

    @property
    def repairs(self) -> list[tuple[Site, Repair]]:
        return [(site, repair) for (site, _), repair in self.plan.items()]


def diagnose(job: Job, thorough: bool, withdrawn: Collection[Key] = ()) -> Diagnosis:
    """If `thorough`, each round proves all sizes again, rather than only those that failed."""
    diagnosis = Diagnosis(job, notes=list(job.notes))
    try:
        _add_rounds(diagnosis, thorough, withdrawn)
    except DeviceLost as lost:
        diagnosis.lost = lost
    return diagnosis


def _add_rounds(diagnosis: Diagnosis, thorough: bool, withdrawn: Collection[Key]) -> None:
    job = diagnosis.job
    runners = {training: Runner(job.subject(training)) for training in job.modes}
    existing = {(site, type(repair)) for site, repair in plan.installed(job.model)}
    for round_number in itertools.count():
        studies = list(_sweep_modes(job, runners, diagnosis.notes, first=not round_number))
        found = [f for study in studies for f in _apply(job.rules, study, studies)]
        # A warning describes code that is still there when its repair is in place.
        found = [f for f in found if not (f.fault.warning and (f.key in diagnosis.plan or f.key in existing))]
        diagnosis.rounds.append(Round(studies, found))
        new: dict[Key, Repair] = {}
        for f in found:
            if f.key and f.fault.repair and f.key not in diagnosis.plan and f.key not in existing:
                if f.key in withdrawn:
                    f.obstacle = "it failed the parity check"
                else:
                    f.obstacle = plan.obstacle(job.model, f.fault.site, f.fault.repair)
                if not f.obstacle:
                    new.setdefault(f.key, f.fault.repair)
        hides_more = any(study.failures for study in studies) or any(
            f.fault.run and f.fault.run.case.force for f in found
        )
        if not new or not (thorough or hides_more):
            return
        diagnosis.plan.update(new)
        for runner in runners.values():
            stale = [f.fault.run for f in found if f.fault.run and f.key in new]
            stale += [failure.run for study in studies for failure in study.failures]
            if thorough or any(not repair.exact for repair in new.values()):
                stale += runner.symbolic
            if any(not repair.exact for repair in new.values()):
                stale += runner.evidence()
            runner.repair([(site, repair) for (site, _), repair in new.items()], stale)


def _sweep_modes(job: Job, runners: dict[bool, Runner], notes: list[str], first: bool) -> Iterator[Study]:
    left = job.time_limit
    for position, (training, runner) in enumerate(list(runners.items())):
        share = left if position == len(runners) - 1 else left * (2 / 3 if training else 1 / 3)
        try:
            study = sweep(runner, job.batches, job.target, share, required=first and training == job.modes[0])
        except Rejected as rejection:
            if not first:  # a repair has broken the example; parity will withdraw it
                study = _broken(job, runner, rejection.failure)
            elif training == job.modes[0]:
                raise UsageError(_rejection(job, rejection.failure)) from None
            else:
                mode = "training" if training else "eval"
                notes.append(
                    f"Not checked in {mode} mode, which cannot run on this example: {rejection.failure.message}"
                )
                del runners[training]
                continue
        left -= share - max(study.clock.left, 0)
        yield study


def _broken(job: Job, runner: Runner, failure: Failure) -> Study:
    return Study(
        runner, job.batches, job.target, Clock(0), 0, [failure.run], [replace(failure, sizes=job.batches.local)]
    )


def _rejection(job: Job, failure: Failure) -> str:
    example, training = job.example, failure.run.training
    advice = "Pass an example that the model accepts"
    if example.size == 1:
        advice += " (two or more samples, if it is one sample that fails)"
    if job.placement.moves_weights and job.placement.gpu:
        advice += f"; note that it was moved to {job.placement.device}, and stays where it is if device is left out"
    if example.left_out:
        advice += f"; note that the inputs have no common batch axis ({example.left_out}), and see batch_dim"
    return (
        f"the model rejects the example at its own batch size, {example.size}, in {'training' if training else 'eval'} "
        f"mode: {failure.message} (at {failure.location}). {advice}, "
        f'or mode="{"eval" if training else "train"}" if it is meant for that mode.'
    )


def _apply(rules: Sequence[Rule], study: Study, studies: Sequence[Study]) -> Iterator[Found]:
    study.modes = studies
    claims: list[tuple[Rule, Fault]] = []
    for rule in rules:
        with study.undecided_if_memory_runs_out(f"a run for {rule.code}"):
            claims.extend((rule, fault) for fault in rule.find(study) if fault.sizes)
    # Where several rules account for a failure, the one that can repair it speaks, or else the first.
    claims.sort(key=lambda claim: claim[1].repair is None)
    fallback = UnknownFailure()
    claims += [(fallback, fault) for fault in fallback.find(study)]
    speaker: dict[Failure, Rule] = {}
    for rule, fault in claims:
        if fault.explains and not fault.warning:
            own = [failure for failure in fault.explains if speaker.setdefault(failure, rule) is rule]
            if not own:
                fault.sizes -= union(failure.sizes for failure in fault.explains)
            fault.sizes |= union(failure.sizes for failure in own)
            fault.explains = own
        sizes = fault.sizes if fault.whole_batch else study.batches.containing(fault.sizes)
        if sizes:
            yield Found(rule, fault, study.training, sizes)
