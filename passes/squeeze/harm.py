"""Find the squeezes that drop a varying axis and so change what the model does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fxguard.rules import Call, Edit, Fault, Location, PatchError, Repair, Run, Site, Study, Written
from fxguard.rules.forcing import forced_runs

from .axes import NAMES, asked_by, follows_a_loss, loses_an_axis, repair_for
from .edits import with_named_axes

_Squeezes = dict[Site, tuple[Call, Repair]]  # by where their repairs go


def harmful_squeezes(study: Study, wanted: Callable[[Call], bool], message: str, suggestion: str) -> Iterator[Fault]:
    """Yield a fault for each `wanted` squeeze that drops a varying axis, if its repair changes what the model does."""
    if not any(map(wanted, study.calls(*NAMES))):
        return
    verdicts: dict[Any, bool] = {}
    writers: dict[Any, Callable[[Written], Written]] = {}

    def faults(sites: _Squeezes, run: Run, shown_by: Run) -> Iterator[Fault]:
        """`shown_by` is `run` itself, or the same case with the faults before these repaired."""
        is_forced = run.case.force is not None
        for site, (call, repair) in sites.items():
            # An edit looks at every instance of its line, so those share the work.
            key = call.location, call.location.span, call.name, tuple(asked_by(call))
            write = writers.setdefault(key, functools.cache(functools.partial(with_named_axes, study, call)))
            yield Fault.at(
                call,
                study.sizes if is_forced else study.reach(run),
                message,
                site=site,
                run=shown_by,
                repair=repair,
                suggestion=suggestion,
                edits=[Edit(call, write, is_fix=True)],
                explains=[shown_by.failure] if shown_by.failure else [],
                warning=is_forced,
            )

    for run in (*study.runs, *(() if study.grid else forced_runs(study, hits=1))):
        lines = _squeezes_by_line(study, run, wanted)
        harmful = _harmful_among(study, run, lines, verdicts)
        yield from faults(harmful, run, run)
        if harmful and run.raised and run.real and run.case.is_plain and len(run.sizes) == 1 and not study.grid:
            for sites, shown_by in _further_on(study, run, wanted, harmful, _together(lines.values())):
                yield from faults(sites, run, shown_by)


def _squeezes_by_line(study: Study, run: Run, wanted: Callable[[Call], bool]) -> dict[Location, _Squeezes]:
    """Return the squeezes that lose an axis in a run, and those that would once the ones before them are repaired."""
    lines: dict[Location, _Squeezes] = {}
    latest: Run | None = run
    while latest is not None and _add_squeezes(study, latest, wanted, lines):
        latest = _behind_squeezes(study, run, latest, lines)
    return lines


def _harmful_among(study: Study, run: Run, lines: dict[Location, _Squeezes], verdicts: dict[Any, bool]) -> _Squeezes:
    """Return the lines whose repair changes the run, or all if it takes them all. `verdicts` keeps earlier answers."""

    def harms(sites: _Squeezes) -> bool:
        ones = [tuple(length == 1 for length in call.inputs[0].shape) for call, _ in sites.values()]
        key = (*sites, *ones, run.failure and (run.failure.kind, run.failure.location))
        if key not in verdicts:
            verdicts[key] = _repair_changes(study, run, _plan(sites))
        return verdicts[key]

    harmful = _together(_plainly_harmful(study, run, lines) or filter(harms, lines.values()))
    everything = _together(lines.values())
    return everything if not harmful and len(lines) > 1 and harms(everything) else harmful


def _further_on(
    study: Study, run: Run, wanted: Callable[[Call], bool], harmful: _Squeezes, judged: _Squeezes
) -> Iterator[tuple[_Squeezes, Run]]:
    """Go on past a run's harmful squeezes, and yield each later one that raises in turn, with the run that shows it.

    A stack of layers may have such a squeeze in each, and each would otherwise take a whole round to come to light.
    """
    plan, seen = _plan(harmful), set(judged)
    latest = _trial_if_repairable(study, run, plan)
    while latest and latest.raised:
        lines: dict[Location, _Squeezes] = {}
        _add_squeezes(study, latest, lambda call: call.site not in seen and wanted(call), lines)
        seen.update(call.site for call in latest.calls if call.name in NAMES)
        if len(lines) != 1:
            return  # the next round tells several apart
        sites = _together(lines.values())
        plan += _plan(sites)
        trial = _trial_if_repairable(study, run, plan)
        if trial is None or not _gets_further(trial, latest):
            return
        yield sites, latest
        latest = trial


def _trial_if_repairable(study: Study, run: Run, plan: list[tuple[Site, Repair]]) -> Run | None:
    """Run the case again with these repairs. Returns None if one of them cannot be put in place."""
    try:
        return study.trial(run.case, plan)
    except PatchError:
        return None


def _together(lines: Iterable[_Squeezes]) -> _Squeezes:
    return {site: entry for sites in lines for site, entry in sites.items()}


def _plan(sites: _Squeezes) -> list[tuple[Site, Repair]]:
    return [(site, repair) for site, (_, repair) in sites.items()]


def _add_squeezes(study: Study, run: Run, wanted: Callable[[Call], bool], lines: dict[Location, _Squeezes]) -> bool:
    """Add the run's squeezes that lose an axis to `lines`, each with its repair. Returns whether any was new."""
    count = sum(map(len, lines.values()))
    for call in run.calls:
        if call.name in NAMES and wanted(call) and loses_an_axis(study, call):
            site, repair = repair_for(study, call)
            lines.setdefault(call.location, {}).setdefault(site, (call, repair))
    return sum(map(len, lines.values())) > count


def _behind_squeezes(study: Study, run: Run, latest: Run, lines: dict[Location, _Squeezes]) -> Run | None:
    """Return the run with these squeezes repaired, if in `latest` a later squeeze's input had lost the axis.

    That one would drop the axis in its turn, so a repair of the first alone changes nothing.
    """
    plan = _plan(_together(lines.values()))
    is_hiding = any(call.name in NAMES and follows_a_loss(study, call) for call in latest.calls)
    if not is_hiding or not all(study.can_repair(site) for site, _ in plan):
        return None
    witness = study.witness(run)
    return study.trial(witness.case, plan) if witness else None


def _plainly_harmful(study: Study, run: Run, lines: dict[Location, _Squeezes]) -> list[_Squeezes]:
    """Return the lines that each alone change the shape of an output. One trial shows them all."""
    plan = _plan(_together(lines.values()))
    if len(lines) < 2 or not run.failure or run.raised or (witness := study.witness(run)) is None:
        return []
    if (trial := _trial_if_repairable(study, witness, plan)) is None:
        return []
    repaired, found = dict(trial.outputs()), {}
    for path, value in witness.outputs():
        if value.source and path in repaired and repaired[path].rank != value.rank:
            causes = {call.location for call in value.makers() if call.name in NAMES and call.location in lines}
            if len(causes) == 1:
                found.update({location: lines[location] for location in causes})
    return list(found.values())


def _repair_changes(study: Study, run: Run, plan: list[tuple[Site, Repair]]) -> bool:
    """Whether these repairs mend a run that fails, or change the result of one that does not."""
    if not all(study.can_repair(site) for site, _ in plan):  # so there is no trying it without the squeeze
        if not run.failure:
            study.undecided.append((study.reach(run), "a squeeze drops the rows' axis where no repair can be tried"))
        return run.failure is not None
    witness = study.witness(run)
    if witness is None:
        return run.failure is not None
    trial = study.trial(witness.case, plan)
    if witness.failure is None:
        # A model written for one sample squeezes its batch on purpose, and works at no other size.
        others = [
            other for other in study.runs if other.size != run.size or (run.size > 1 and other.point != run.point)
        ]
        others_work = any(not other.failure for other in others) or bool(run.case.force)
        return trial.failure is None and others_work and not trial.same_output(witness)
    return _gets_further(trial, witness)


def _gets_further(trial: Run, witness: Run) -> bool:
    """Whether a trial works where the witness fails, or fails in another way and no sooner."""
    before, after = witness.failure, trial.failure
    if before is None or after is None:
        return after is None
    moved = (after.site, after.kind, after.message) != (before.site, before.kind, before.message)
    return moved and (not trial.raised or (witness.raised and len(trial.calls) >= len(witness.calls)))
