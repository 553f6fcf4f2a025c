"""One comparison: the patched model against the original, or where that is no guide, against the references."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

from torch import nn

from ..contract.records import Case
from ..core import tree
from ..isolate import machine
from ..record.program import Program
from ..repair import Function, Plan, Repair
from ..report.model import IN_OUTLINE, Difference, Parity
from . import closeness
from .outcome import PARTS, Check, Outcome, run
from .outline.known_calls import NoOutline

ORIGINAL = "the original"


def compare(check: Check, plan: Plan, trusted: Plan = ()) -> Parity:
    """Run the patched model and what it must equal, and return their differences.

    `trusted` repairs stand in by their references on both sides, so that any difference is due to `plan`.
    """
    try:
        with machine.watching():
            return _compare(check, plan, trusted)
    except machine.OutOfMemory:
        return skipped(check.program, check.case, "out of memory")


def passed_in_outline(check: Check, plan: Plan) -> Parity | None:
    """Compare in outline, and return the entry if it passes.

    An outline can only pass. Whether a repair is wrong is left to full runs.
    """
    try:
        entry = compare(check, plan)
    except (NoOutline, machine.OwnError, Exception):  # such as a `train()` of the model's own that reads its weights
        return None
    if entry.skipped or not entry.ok:
        return None
    return replace(entry, note=f"{entry.note}; {IN_OUTLINE}" if entry.note else IN_OUTLINE)


def skipped(program: Program, case: Case, why: str) -> Parity:
    return _entry(program, case, "nothing", f"skipped: {why}")


def _entry(program: Program, case: Case, against: str, note: str) -> Parity:
    mode = "train" if program.training else "eval"
    return Parity(case.size, mode, str(program.device), against, note=note, lengths=case.lengths)


class _Reference(Repair):
    """Runs a repair's reference. `jitter` puts its result off by a few roundings, as any right rewrite's may be."""

    def __init__(self, repair: Repair, jitter: Function | None = None) -> None:
        self.repair, self.jitter = repair, jitter

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = self.repair.reference(module, call, *args, **kwargs)
        return tree.map_tensors(self.jitter, result) if self.jitter else result


def _references(plan: Plan, jitter: Function | None = None) -> Plan:
    return [(site, _Reference(repair, jitter)) for site, repair in plan]


def _compare(check: Check, plan: Plan, trusted: Plan) -> Parity:
    if check.rehearsal:
        plan = [(site, repair.rehearsal() or repair) for site, repair in plan]
    everything = [*plan, *trusted]
    original = _original_if_right(check, everything)
    referenced = [] if original else everything  # the repairs whose references stand in for the original
    want = original or run(check, _references(referenced), contexts=referenced)
    got = run(check, [*plan, *_references(trusted)], emitted=True, contexts=referenced)
    if want.error and got.error:
        return skipped(check.program, check.case, "the model still fails here")

    against = ", ".join(dict.fromkeys(repair.compared_with for _, repair in referenced)) or ORIGINAL
    entry = _entry(check.program, check.case, against, _note(check))
    if want.error or got.error:
        side = "the reference" if want.error else "the patched model"
        return replace(entry, outputs=Difference(math.inf, 0.0), note=f"{side} raises {want.error or got.error}")

    errors = got.errors(want)
    tolerances = _tolerances(check, want, errors, referenced, is_original=original is not None)
    compared = [part for part in PARTS if want.parts[part] or got.parts[part]]
    differences: dict[str, Any] = {part: Difference(errors[part], tolerances[part]) for part in compared}
    return replace(entry, **differences)


def _original_if_right(check: Check, plan: Plan) -> Outcome | None:
    """Return what the original gives, if the patched model must give the same."""
    if check.original_is_wrong or not all(repair.exact for _, repair in plan):
        return None
    outcome = run(check, ())
    return None if outcome.error or (plan and outcome.has_nan) else outcome


def _tolerances(
    check: Check, want: Outcome, errors: dict[str, float], referenced: Plan, is_original: bool
) -> dict[str, float]:
    # The original runs the same kernels on the same shapes as the patched model, so TF32 rounds both alike.
    rounding = check.rounding_of(want, with_tf32=not is_original)
    least = check.least_tolerance(rounding, is_same_route=is_original)
    is_outline = check.known_calls is not None  # which is too unlike a run to show the model's noise
    if not is_outline and any(least < error < math.inf for error in errors.values()):
        # How far the reference is from itself, when run again or with other roundings, sets what is tolerable.
        jitter = functools.partial(closeness.jittered, tf32=check.tf32)
        noisy = run(check, _references(referenced, jitter), contexts=referenced)
        if not noisy.error:
            return {
                part: max(least, closeness.tolerance(noise, rounding)) for part, noise in noisy.errors(want).items()
            }
    return dict.fromkeys(PARTS, least)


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
