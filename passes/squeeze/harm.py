"""Find the squeezes that drop a varying axis and so change what the model does."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from fxguard.rules import Call, Edit, Fault, Location, PatchError, Repair, Run, Site, Study, Written
from fxguard.rules.forcing import forced_runs

from .axes import NAMES, asked_by, follows_a_loss, loses_an_axis, repair_for
from .edits import with_named_axes

_Line = dict[Site, tuple[Call, Repair]]  # the squeezes on one line of code, by where their repairs go


def harmful_squeezes(study: Study, wanted: Callable[[Call], bool], message: str, suggestion: str) -> Iterator[Fault]:
    if not any(map(wanted, study.calls(*NAMES))):
        return
    verdicts: dict[Any, bool] = {}
    writers: dict[Any, Callable[[Written], Written]] = {}

    def edit_of(call: Call) -> Edit:
        """An edit looks at every instance of its line, so those share the work."""
        key = call.location, call.location.span, call.name, tuple(asked_by(call))
        write = writers.setdefault(key, functools.cache(functools.partial(with_named_axes, study, call)))
        return Edit(call, write, is_fix=True)

    for run in (*study.runs, *(() if study.grid else forced_runs(study, hits=1))):
        lines: dict[Location, _Line] = {}
        latest: Run | None = run
        while latest is not None and _add_squeezes(study, latest, wanted, lines):
            latest = _behind_squeezes(study, run, latest, lines)

        def harms(sites: _Line) -> bool:
            ones = [tuple(length == 1 for length in call.inputs[0].shape) for call, _ in sites.values()]
            key = (*sites, *ones, run.failure and (run.failure.kind, run.failure.location))
            if key not in verdicts:
                verdicts[key] = _repair_changes(study, run, [(site, repair) for site, (_, repair) in sites.items()])
            return verdicts[key]

        harmful = _plainly_harmful(study, run, lines) or [sites for sites in lines.values() if harms(sites)]
        together = {site: entry for sites in lines.values() for site, entry in sites.items()}
        if not harmful and len(lines) > 1 and harms(together):
            harmful = [together]
        for site, (call, repair) in (entry for sites in harmful for entry in sites.items()):
            forced = run.case.force is not None
            yield Fault.at(
                call,
                study.sizes if forced else study.reach(run),
                message,
                site=site,
                run=run,
                repair=repair,
                suggestion=suggestion,
                edits=[edit_of(call)],
                explains=[run.failure] if run.failure else [],
                warning=forced,
            )


def _add_squeezes(study: Study, run: Run, wanted: Callable[[Call], bool], lines: dict[Location, _Line]) -> bool:
    """Add the run's squeezes that lose an axis to `lines`, each with its repair. Returns whether any was new."""
    count = sum(map(len, lines.values()))
    for call in run.calls:
        if call.name in NAMES and wanted(call) and loses_an_axis(study, call):
            site, repair = repair_for(study, call)
            lines.setdefault(call.location, {}).setdefault(site, (call, repair))
    return sum(map(len, lines.values())) > count


def _behind_squeezes(study: Study, run: Run, latest: Run, lines: dict[Location, _Line]) -> Run | None:
    """The run with these squeezes repaired, if its `latest` form has a later squeeze whose input had lost the axis.

    That one would drop the axis in its turn, so a repair of the first alone changes nothing.
    """
    plan = [(site, repair) for sites in lines.values() for site, (_, repair) in sites.items()]
    is_hiding = any(call.name in NAMES and follows_a_loss(study, call) for call in latest.calls)
    if not is_hiding or not all(study.can_repair(site) for site, _ in plan):
        return None
    witness = study.witness(run)
    return study.trial(witness.case, plan) if witness else None


def _plainly_harmful(study: Study, run: Run, lines: dict[Location, _Line]) -> list[_Line]:
    """The lines that each alone change the shape of an output. One trial shows them all, however many they are."""
    plan = [(site, repair) for sites in lines.values() for site, (_, repair) in sites.items()]
    if len(lines) < 2 or not run.failure or run.raised or (witness := study.witness(run)) is None:
        return []
    try:
        trial = study.trial(witness.case, plan)
    except PatchError:
        return []
    repaired, found = dict(trial.outputs()), {}
    for path, value in witness.outputs():
        if value.source and path in repaired and repaired[path].rank != value.rank:
            causes = {call.location for call in value.makers() if call.name in NAMES and call.location in lines}
            if len(causes) == 1:
                found.update({location: lines[location] for location in causes})
    return list(found.values())


def _repair_changes(study: Study, run: Run, plan: list[tuple[Site, Repair]]) -> bool:
    if not all(study.can_repair(site) for site, _ in plan):  # so there is no trying it without the squeeze
        if not run.failure:
            study.undecided.append((study.reach(run), "a squeeze drops the rows' axis where no repair can be tried"))
        return run.failure is not None
    witness = study.witness(run)
    if witness is None:
        return run.failure is not None
    trial = study.trial(witness.case, plan)
    before, after = witness.failure, trial.failure
    if before is None:
        # A model written for one sample squeezes its batch on purpose, and works at no other size.
        others = [
            other for other in study.runs if other.size != run.size or (run.size > 1 and other.point != run.point)
        ]
        others_work = any(not other.failure for other in others) or bool(run.case.force)
        return after is None and others_work and not trial.same_output(witness)
    if after is None:
        return True
    moved = (after.site, after.kind, after.message) != (before.site, before.kind, before.message)
    return moved and (not trial.raised or (witness.raised and len(trial.calls) >= len(witness.calls)))
