"""Compare the patched model with the original, or where the original fails, with each repair's own reference."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..contract.records import Case
from ..core import tree
from ..diagnose.claims import Key
from ..diagnose.job import Job
from ..diagnose.nodes import with_graphs
from ..diagnose.rounds import Diagnosis, diagnose
from ..emit.emit import Graphs
from ..errors import UsageError
from ..grid import spell
from ..repair import Function, Plan, Repair
from ..report.model import IN_OUTLINE, Difference, Parity
from ..run import machine, placement
from ..run.program import Program
from ..sizes import union
from ..sweep.sweep import Sweep
from . import closeness
from .cases import is_silent, wanted
from .known_calls import NoOutline
from .outcome import PARTS, Check, run
from .outlining import Outlining

_NO_TIME = "time ran out; raise time_limit"
_IN_PLACE = Graphs(obstacle="is repaired in place", keeps_root_class=True)
#: The forms that a model is given if it fails with graphs, in the order in which they are tried.
_PLAINER = (
    Graphs(obstacle="gave a graph that failed the parity check, or shares a model with one that did"),
    Graphs(obstacle="is in a model that keeps its class, since it failed parity as a subclass", keeps_root_class=True),
)


class _WrongForm(Exception):
    """A check fails, and passes with the model in the plainer form that is this error's argument."""


def diagnose_and_verify(job: Job, in_place: bool) -> tuple[Diagnosis, list[Parity]]:
    """Diagnose again without each repair that fails the comparison, until all that are left pass."""
    withdrawn: dict[Key, str] = {}
    while True:
        diagnosis = diagnose(job, prove_again=True, withdrawn=withdrawn)
        if diagnosis.lost:
            return diagnosis, []
        try:
            diagnosis = replace(diagnosis, graphs=_IN_PLACE) if in_place else with_graphs(diagnosis)
            diagnosis, table, wrong = _verify_in_a_form_that_holds(diagnosis)
        except machine.DeviceLost as lost:
            return replace(diagnosis, lost=lost), []
        except UsageError:
            raise
        except (machine.OwnError, Exception) as error:
            reason = machine.reason(error, "the parity check")
            table, wrong = [], dict.fromkeys(diagnosis.plan, reason)
            job = replace(job, errors=(*job.errors, reason))
        if not wrong:
            errors = tuple(dict.fromkeys((*diagnosis.errors, *job.errors)))
            return replace(diagnosis, errors=errors), table
        withdrawn = {**diagnosis.withdrawn, **wrong}


def _verify_in_a_form_that_holds(diagnosis: Diagnosis) -> tuple[Diagnosis, list[Parity], dict[Key, str]]:
    notes: list[str] = []
    try:
        table, wrong = verify(diagnosis, notes)
    except _WrongForm as error:
        return _verify_in_a_form_that_holds(replace(diagnosis, graphs=error.args[0]))
    return replace(diagnosis, notes=(*diagnosis.notes, *notes)), table, wrong


def verify(diagnosis: Diagnosis, notes: list[str]) -> tuple[list[Parity], dict[Key, str]]:
    """The parity table, and the repairs that must be withdrawn, each with what gave it away. It adds to `notes`."""
    table = []
    silent = any(claim.key in diagnosis.plan and is_silent(claim.fault) for claim in diagnosis.claims)
    for swept, program in _programs(diagnosis, notes):
        failing = union(failure.sizes for failure in swept.failures if silent)
        outlining = Outlining(diagnosis, swept)
        for check in _checks(diagnosis, swept, program):
            if isinstance(check, Parity):
                table.append(check)
                continue
            entry = _passed_in_outline(outlining.outlined(check), diagnosis.repairs) or _compare(
                check, diagnosis.repairs
            )
            if not entry.ok and check.case.size in failing and not check.original_is_wrong:
                # A size that fails for one choice of rows may hide a silent fault for another.
                check = replace(check, original_is_wrong=True)
                entry = _compare(check, diagnosis.repairs)
            for form in () if entry.ok else _plainer_than(check.graphs):
                if _compare(replace(check, graphs=form), diagnosis.repairs).ok:
                    raise _WrongForm(form)
            table.append(entry)
            if not entry.ok and (culprits := _culprits(check, diagnosis, entry)):
                why = entry.note or f"it differs from {entry.against}"
                where = "" if program.device == diagnosis.job.placement.device else f" on {program.device}"
                point = spell(entry.size, entry.lengths)
                return table, dict.fromkeys(culprits, f"at {point} in {entry.mode} mode{where} {why}")
    return table, {}


def _passed_in_outline(check: Check | None, plan: Plan) -> Parity | None:
    """An outline can only pass. Whether a repair is wrong is left to full runs."""
    try:
        entry = check and _compare(check, plan)
    except NoOutline:
        return None
    if entry is None or entry.skipped or not entry.ok:
        return None
    return replace(entry, note="; ".join(filter(None, (entry.note, IN_OUTLINE))))


def _plainer_than(graphs: Graphs | None) -> Sequence[Graphs]:
    if graphs is None or graphs.keeps_root_class:
        return ()
    return _PLAINER[1:] if graphs.obstacle else _PLAINER


def _programs(diagnosis: Diagnosis, notes: list[str]) -> Iterator[tuple[Sweep, Program]]:
    """Each mode where the model is, and then on the GPU if it can be moved there. If not, a note says why."""
    job, sweeps = diagnosis.job, diagnosis.rounds[0].sweeps
    for swept in sweeps:
        yield swept, job.program(swept.training)
    for swept in sweeps if job.parity_on_gpu else ():
        program, obstacle = job.program(swept.training).at_first_of(placement.on_gpu(job.example.inputs))
        if obstacle:
            mode = "training" if swept.training else "eval"
            notes.append(f"Parity in {mode} mode ran on the CPU alone. Moved to the GPU: {obstacle}")
        else:
            yield swept, program


def _checks(diagnosis: Diagnosis, swept: Sweep, program: Program) -> Iterator[Check | Parity]:
    if swept.runner.reference is None:
        yield _skipped(program, Case(program.example.size), "the model cannot run here")
        return
    tf32 = bool(program.placement.gpu) and any(closeness.uses_tf32(cover.trace.calls) for cover in swept.covers)
    for case, is_needed, is_wrong, fits in wanted(diagnosis, swept):
        if not fits:
            yield _skipped(program, case, "too large to run here")
        elif not is_needed and program.clock.left <= 0:
            yield _skipped(program, case, _NO_TIME)
        else:
            yield Check(program, case, is_wrong, tf32, diagnosis.graphs)
    repairs = [c.fault.repair for c in diagnosis.claims if c.training == swept.training and c.key in diagnosis.plan]
    if any(repair and repair.rehearsal() for repair in repairs):
        yield Check(program, Case(max(program.example.size, 2)), True, tf32, diagnosis.graphs, rehearsal=True)


def _skipped(program: Program, case: Case, why: str) -> Parity:
    mode = "train" if program.training else "eval"
    return Parity(case.size, mode, str(program.device), "nothing", note=f"skipped: {why}", lengths=case.lengths)


class _Reference(Repair):
    """Runs a repair's reference. `jitter` puts its result off by a few roundings, as any right rewrite's may be."""

    def __init__(self, repair: Repair, jitter: Function | None = None) -> None:
        self.repair, self.jitter = repair, jitter

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = self.repair.reference(module, call, *args, **kwargs)
        return tree.map_tensors(self.jitter, result) if self.jitter else result


def _compare(check: Check, plan: Plan, trusted: Plan = ()) -> Parity:
    """`trusted` repairs stand in by their references on both sides, so that any difference is due to `plan`."""
    try:
        with machine.watching():
            return _compare_or_run_out(check, plan, trusted)
    except machine.OutOfMemory:
        return _skipped(check.program, check.case, "out of memory")


def _compare_or_run_out(check: Check, plan: Plan, trusted: Plan) -> Parity:
    program, case = check.program, check.case
    if check.rehearsal:
        plan = [(site, repair.rehearsal() or repair) for site, repair in plan]
    everything = [*plan, *trusted]

    def references(repairs: Plan, jitter: Function | None = None) -> Plan:
        return [(site, _Reference(repair, jitter)) for site, repair in repairs]

    want = None if check.original_is_wrong or not all(r.exact for _, r in everything) else run(check, ())
    original = want is not None and not want.error and not (want.has_nan and everything)
    if want is None or not original:
        want = run(check, references(everything), contexts=everything)
    got = run(check, [*plan, *references(trusted)], emitted=True, contexts=() if original else everything)
    against = "the original" if original else ", ".join(dict.fromkeys(r.compared_with for _, r in everything))
    mode = "train" if program.training else "eval"
    entry = Parity(
        case.size, mode, str(program.device), against or "the original", note=_note(check), lengths=case.lengths
    )
    if want.error and got.error:
        return _skipped(program, case, "the model still fails here")
    if want.error or got.error:
        side = "the reference" if want.error else "the patched model"
        return replace(entry, outputs=Difference(math.inf, 0.0), note=f"{side} raises {want.error or got.error}")

    floats = [t for t in tree.tensors(want.parts) if t.is_floating_point()]
    # The original runs the same kernels on the same shapes as the patched model, so TF32 rounds both alike.
    rounding = max((closeness.rounding(t, check.tf32 and not original) for t in floats), default=0.0)
    floor = 0.0 if original and program.device.type == "cpu" else closeness.least_tolerance(rounding)
    errors = got.errors(want)
    tolerances = dict.fromkeys(PARTS, floor)
    if any(floor < error < math.inf for error in errors.values()):
        # How far the reference is from itself, when run again or with other roundings, sets what is tolerable.
        jitter = functools.partial(closeness.jittered, tf32=check.tf32)
        noisy = run(check, ()) if original else run(check, references(everything, jitter), contexts=everything)
        for part, noise in noisy.errors(want).items() if not noisy.error else ():
            tolerances[part] = max(floor, closeness.tolerance(noise, rounding))
    compared = [part for part in PARTS if want.parts[part] or got.parts[part]]
    differences: dict[str, Any] = {part: Difference(errors[part], tolerances[part]) for part in compared}
    return replace(entry, **differences)


def _note(check: Check) -> str:
    case = check.case
    if case.force:
        return case.note or "a value forced"
    if check.rehearsal:
        return "made to act at this size"
    if case.before:
        return f"after a batch of {case.before[-1]}"
    if case.samples:
        return f"with sample {case.suspect}"
    return "rows of the example rearranged" if case.rows else ""


def _culprits(check: Check, diagnosis: Diagnosis, entry: Parity) -> list[Key]:
    """The repairs that fail this check by themselves, or all of them if it takes several."""
    plan = diagnosis.plan
    if entry.against == "the original" and not _compare(check, ()).ok:
        return []  # the copy differs with no repair in it

    def fails(keys: Sequence[Key]) -> bool:
        chosen = [(key[0], plan[key]) for key in keys]
        others = [(key[0], repair) for key, repair in plan.items() if key not in keys]
        return not _compare(check, chosen, [] if entry.against == "the original" else others).ok

    lacking = [key for key in plan if key[1].reference is Repair.reference]
    found: list[Key] = []
    for kind in dict.fromkeys(key[1] for key in plan) if not lacking else ():
        keys = [key for key in plan if key[1] is kind]
        if fails(keys):
            singly = keys if 1 < len(keys) <= check.program.policy.repairs_blamed_singly else []
            found += [key for key in singly if fails([key])] or keys
    return lacking or found or list(plan)
