"""Make each comparison that a diagnosis calls for, and withdraw the repairs that fail one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..contract.records import Case
from ..core.progress import decisions
from ..core.shortcuts import Declined
from ..diagnose.claims import Key
from ..diagnose.job import Job
from ..diagnose.nodes import with_graphs
from ..diagnose.rounds import Diagnosis, diagnose
from ..emit.emit import Graphs
from ..errors import UsageError
from ..grid import spell
from ..inputs import placement
from ..isolate import machine
from ..record.placing import at_best_of
from ..record.program import Program
from ..repair import Repair
from ..report.model import Parity
from ..sizes import union
from ..sweep.result import Sweep
from . import closeness
from .cases import is_silent, wanted
from .comparison import ORIGINAL, compare, passed_in_outline, skipped
from .outcome import Check
from .outline.choosing import Outlining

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
    """Return the parity table, and the repairs that must be withdrawn, each with what gave it away.

    It adds to `notes`.
    """
    table = []
    for swept, program in _programs(diagnosis, notes):
        outlining = Outlining(diagnosis, swept)
        for check in _checks(diagnosis, swept, program):
            if isinstance(check, Parity):  # it is skipped
                table.append(check)
                continue
            outlined = outlining.outlined(check)
            if isinstance(outlined, Declined):
                decisions.debug("parity in outline declines at batch %d: %s", check.case.size, outlined.reason)
            elif entry := passed_in_outline(outlined, diagnosis.repairs):
                table.append(entry)
                continue
            entry = compare(check, diagnosis.repairs)
            if not entry.ok and _may_be_silently_wrong(check, diagnosis, swept):
                check = replace(check, original_is_wrong=True)
                entry = compare(check, diagnosis.repairs)
            table.append(entry)
            if not entry.ok and (wrong := _blame(check, diagnosis, entry)):
                return table, wrong
    return table, {}


def _may_be_silently_wrong(check: Check, diagnosis: Diagnosis, swept: Sweep) -> bool:
    """Whether the original is in doubt here, though no fault names the case.

    A size that fails for one choice of rows may hide a silent fault for another, and one that was not asked for was
    never judged.
    """
    has_silent_fault = any(claim.key in diagnosis.plan and is_silent(claim.fault) for claim in diagnosis.claims)
    judged = diagnosis.job.batches.local | [check.program.example.size]
    known_to_work = judged - union(failure.sizes for failure in swept.failures)
    return has_silent_fault and check.case.size not in known_to_work and not check.original_is_wrong


def _blame(check: Check, diagnosis: Diagnosis, entry: Parity) -> dict[Key, str]:
    """Return the repairs that a failed check is due to, each with the reason.

    Raises _WrongForm if it is due to the graphs.
    """
    for form in _plainer_than(check.graphs):
        if compare(replace(check, graphs=form), diagnosis.repairs).ok:
            raise _WrongForm(form)
    why = entry.note or f"it differs from {entry.against}"
    device = check.program.device
    where = "" if device == diagnosis.job.placement.device else f" on {device}"
    reason = f"at {spell(entry.size, entry.lengths)} in {entry.mode} mode{where} {why}"
    return dict.fromkeys(_culprits(check, diagnosis, entry), reason)


def _plainer_than(graphs: Graphs | None) -> Sequence[Graphs]:
    if graphs is None or graphs.keeps_root_class:
        return ()
    return _PLAINER[1:] if graphs.obstacle else _PLAINER


def _programs(diagnosis: Diagnosis, notes: list[str]) -> Iterator[tuple[Sweep, Program]]:
    """Yield each mode where the model is, and then on the GPU if it can be moved there. If not, a note says why."""
    job, sweeps = diagnosis.job, diagnosis.rounds[0].sweeps
    for swept in sweeps:
        yield swept, job.program(swept.training)
    if not job.parity_on_gpu:
        return
    for swept in sweeps:
        program, runner = job.program(swept.training), swept.runner
        choices = placement.preferring(placement.on_gpu(job.example), program.usual_move)
        program, obstacle = at_best_of(program, choices, [runner.reference.size] if runner.has_reference else [])
        if obstacle:
            mode = "training" if swept.training else "eval"
            notes.append(f"Parity in {mode} mode ran on the CPU alone. Moved to the GPU: {obstacle}")
        else:
            yield swept, program


def _checks(diagnosis: Diagnosis, swept: Sweep, program: Program) -> Iterator[Check | Parity]:
    if not swept.runner.has_reference:
        yield skipped(program, Case(program.example.size), "the model cannot run here")
        return
    tf32 = bool(program.placement.gpu) and any(closeness.uses_tf32(cover.trace.calls) for cover in swept.covers)
    rounding = closeness.coarsest_rounding(swept.covers)
    for case, is_needed, is_wrong, fits in wanted(diagnosis, swept):
        if not fits:
            yield skipped(program, case, "too large to run here")
        elif not is_needed and program.clock.left <= 0:
            yield skipped(program, case, _NO_TIME)
        else:
            yield Check(program, case, is_wrong, tf32, diagnosis.graphs, rounding)
    repairs = [c.fault.repair for c in diagnosis.claims if c.training == swept.training and c.key in diagnosis.plan]
    if any(repair and repair.rehearsal() for repair in repairs):
        yield Check(program, Case(max(program.example.size, 2)), True, tf32, diagnosis.graphs, rounding, rehearsal=True)


def _culprits(check: Check, diagnosis: Diagnosis, entry: Parity) -> list[Key]:
    """Return the repairs that fail this check by themselves, or all of them if it takes several."""
    plan = diagnosis.plan
    if entry.against == ORIGINAL and not compare(check, ()).ok:
        return []  # the copy differs with no repair in it

    def fails(keys: Sequence[Key]) -> bool:
        chosen = [(key[0], plan[key]) for key in keys]
        others = [(key[0], repair) for key, repair in plan.items() if key not in keys]
        return not compare(check, chosen, [] if entry.against == ORIGINAL else others).ok

    if lacking := [key for key in plan if key[1].reference is Repair.reference]:
        return lacking
    found: list[Key] = []
    for kind in dict.fromkeys(key[1] for key in plan):
        keys = [key for key in plan if key[1] is kind]
        if fails(keys):
            singly = keys if 1 < len(keys) <= check.program.policy.repairs_blamed_singly else []
            found += [key for key in singly if fails([key])] or keys
    return found or list(plan)
