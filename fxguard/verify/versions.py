"""Compare a model that is built from edited source with the one from before the edit."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..diagnose.rounds import Diagnosis
from ..grid import spell
from . import closeness
from .cases import wanted
from .outcome import Check, Outcome, run


class Recorded(NamedTuple):
    """What the unedited model gave in one case."""

    check: Check
    outcome: Outcome
    is_repaired: bool  # the original fails there, so the outcome is that with its repairs
    noise: dict[str, float]  # for each part, how far a second run was from it


def record(diagnosis: Diagnosis) -> Iterator[Recorded]:
    """Run the unedited model in the cases that parity would run, and yield each outcome.

    Two versions of a module cannot be imported at once, so results are kept.
    """
    is_exact = all(repair.exact for _, repair in diagnosis.repairs)
    for swept in (swept for swept in diagnosis.rounds[0].sweeps if swept.runner.has_reference):
        program = diagnosis.job.program(swept.training)
        rounding = closeness.coarsest_rounding(swept.covers)
        for each in (each for each in wanted(diagnosis, swept) if each.fits):
            check = Check(program, each.case, each.original_is_wrong, tf32=False, graphs=None, rounding=rounding)
            outcome = run(check, ())
            is_repaired = each.original_is_wrong or not is_exact or bool(outcome.error) or outcome.has_nan
            plan = diagnosis.repairs if is_repaired else ()
            outcome = run(check, plan) if is_repaired else outcome
            if not outcome.error and not (again := run(check, plan)).error:
                yield Recorded(check, outcome, is_repaired, again.errors(outcome))


def difference(recorded: Sequence[Recorded], edited: Diagnosis) -> str:
    """Return the first way in which the edited model differs, or nothing."""
    if not recorded:
        return "there is no case in which it can be compared with the original"
    for check, want, is_repaired, noise in recorded:
        training = check.program.training
        got = run(
            replace(check, program=edited.job.program(training), twin=check), edited.repairs if is_repaired else ()
        )
        where = f"at {spell(check.case.size, check.case.lengths)} in {'training' if training else 'eval'} mode"
        if got.error:
            return f"{where} it raises {got.error}"
        rounding = check.rounding_of(want, with_tf32=False)
        least = check.least_tolerance(rounding, is_same_route=True)
        for part, error in got.errors(want).items():
            if error > max(least, closeness.tolerance(noise[part], rounding)):
                return f"{where} its {part} differ from those of the {'repaired model' if is_repaired else 'original'}"
    return ""
