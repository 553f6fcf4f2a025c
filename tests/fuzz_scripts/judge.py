"""Hold one generated script's dry run, with replay forced on, against its real run."""

from typing import NamedTuple

import dry_runs

from .generate import script


class Verdict(NamedTuple):
    real: object  # None, the line that raises, "NaN", or both
    dry: object  # the same, or why it is undecided
    steps_replayed: int

    @property
    def agrees(self):
        dry, real = (each if isinstance(each, tuple) else (each,) for each in (self.dry, self.real))
        return not set(dry).isdisjoint(real)


def judge(seed):
    """Call it in an empty working directory. For every other seed, a failure is confirmed by its last steps alone."""
    dry_runs.write(script(seed))
    report = dry_runs.dry_run(budgets=dry_runs.LONG if seed % 2 else dry_runs.REPLAYING)
    return Verdict(dry_runs.real_run(), _first_failure(report), report.steps_replayed)


def _first_failure(report):
    """A finding has the line of its cause, and that at which it surfaces."""
    if not report.errors:
        return report.undecided or None
    first = min(report.errors, key=lambda finding: finding.step)
    if "first such value" in first.error or "is given a NaN" in first.error:
        return "NaN"
    return tuple(place.line for place in (first.location, first.surfaces) if place)
