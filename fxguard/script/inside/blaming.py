"""Turn a failure of the script into a finding: its line, when it strikes, and the rule that knows its cause."""

from __future__ import annotations

import re
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from ...core.code import Owner
from ...core.location import Location
from ...errors import describe
from ..account import Cause, Stop
from ..replay.loaders import LoaderReplay
from ..replay.signature import spell_shapes
from . import bad_samples, call_checks, plain_findings, stack
from .finite import BadValue, SpoiltBackward
from .loop_calls import LoopCall, LoopCalls
from .model_checks import NOT_FINITE, OTHER_RANK, RAISES, ModelChecks
from .timeline import Batch, Timeline

if TYPE_CHECKING:
    from ...report.model import Finding

_ABOUT_AN_AXIS = re.compile(
    r"dimension|0-d|unsized|not iterable|not subscriptable|no len|shape|size|indices|axis", re.I
)
_ABOUT_NO_AXIS = re.compile(r"0-d|zero-dim|unsized|same number of dimensions|equal size", re.I)


class Blame:
    def __init__(self, timeline: Timeline, loop: LoopCalls, checks: ModelChecks, loaders: LoaderReplay) -> None:
        self.timeline, self.loop, self.checks, self.loaders = timeline, loop, checks, loaders

    def for_error(self, error: BaseException, line: Location) -> Stop:
        timeline = self.timeline
        timeline.fail_at(stack.lines_of(error, Owner.USER))
        is_about_shapes = bool(_ABOUT_AN_AXIS.search(str(error))) and "state_dict" not in str(error)
        when = timeline.when(says_what_is_new=is_about_shapes or not timeline.is_between_passes)
        plain = plain_findings.of_error(error, line, when, timeline.step.number)
        stop = Stop(Cause.RAISES, step=timeline.step.number, skipped=timeline.skipped(), plain=plain)
        if self.loaders.failure and self.loaders.failure[0] is error:
            return replace(stop, plain=bad_samples.of_a_loaders_error(plain, *self.loaders.failure[1:]))
        if isinstance(error, SystemExit):
            return stop
        failed = self.loop.failed[1] if self.loop.failed and self.loop.failed[0] is error else None
        if failed:
            stop = replace(stop, plain=_with_its_shapes(plain, failed))
        if (batch := timeline.step.batch) and batch.of.dataset is not None and not timeline.is_between_passes:
            stop = replace(stop, plain=bad_samples.of_a_bad_target(stop.finding, batch.of.dataset, batch.indices))
        in_a_model = self._raising_suspect(error, plain) or self._earlier_suspect(plain)
        if in_a_model:
            return self._explained_by_the_engine(stop, in_a_model)
        odd = self.loop.odd if self.loop.odd and self._may_follow(plain, self.loop.odd.step) else None
        for call in filter(None, (odd, failed)):
            if found := call_checks.explain_change(call, self.checks):
                return replace(self._explained(stop, found), loop_lines=call.lines)
        return replace(stop, plain=_after(stop.finding, odd)) if odd else stop

    def _explained_by_the_engine(self, stop: Stop, suspect: Finding) -> Stop:
        cause, repairs = self.checks.repair(suspect)
        return replace(self._explained(stop, cause), repairs=repairs)

    def _raising_suspect(self, error: BaseException, plain: Finding) -> Finding | None:
        """Return what the engine has found at a line of this error's traceback."""
        lines = set(stack.lines_of(error, Owner.USER, Owner.LIBRARY))
        for suspect in reversed(self.checks.suspects_of_last_step()):
            is_alike = suspect.symptom == RAISES and suspect.error.partition(":")[0] == type(error).__name__
            has_its_line = bool(lines & {suspect.location, suspect.surfaces}) or suspect.error == describe(error)
            if is_alike and has_its_line and suspect.code != plain_findings.CODE:
                return replace(suspect, when=plain.when, step=plain.step)
        return None

    def _earlier_suspect(self, plain: Finding) -> Finding | None:
        """Return a model's output that has lost an axis, if the error may come of that."""
        suspects = (each for each in reversed(self.checks.suspects) if each.symptom == OTHER_RANK)
        return next((each for each in suspects if self._may_follow(plain, each.step or 0)), None)

    def _may_follow(self, plain: Finding, step: int) -> bool:
        """Whether an error may come of an axis that was lost in this step."""
        pattern = _ABOUT_AN_AXIS if step == self.timeline.step.number else _ABOUT_NO_AXIS
        return bool(pattern.search(plain.error))

    def for_value(self, spoilt: SpoiltBackward, origin: BadValue | None) -> Stop:
        """The `origin` is known if the step was traced."""
        line, number = spoilt.line or Location(sys.argv[0], 1), spoilt.step
        place = origin.call.location if origin else line
        error, surfaces = _spell(origin) if origin else "", None if place == line else line
        plain = plain_findings.at(place, spoilt.message, error, spoilt.when, number, surfaces)
        needs_training = origin is None or origin.needs_training
        stop = Stop(Cause.NOT_FINITE, step=number, skipped=spoilt.skipped, plain=plain, needs_training=needs_training)
        if origin is None or origin.is_given:
            return stop
        for suspect in self.checks.suspects_of_last_step():
            if suspect.symptom == NOT_FINITE and suspect.step == number and suspect.code != plain_findings.CODE:
                return self._explained_by_the_engine(stop, suspect)
        found = call_checks.explain_change(origin.call, self.checks)
        return replace(self._explained(stop, found), loop_lines=origin.call.lines) if found else stop

    def _explained(self, stop: Stop, cause: Finding) -> Stop:
        """The rule's finding gets the error that the run has really met."""
        plain = stop.finding
        surfaces = plain.location if plain.location != cause.location else plain.surfaces
        explained = replace(cause, error=plain.error, surfaces=surfaces, severity="error", evidence="reproduced")
        return replace(stop, explained=_with_drop_last(explained, self.timeline.step.batch))


def _with_drop_last(finding: Finding, batch: Batch | None) -> Finding:
    """Advise `drop_last` for a fault of the size of a training pass's short batch, where its full ones have worked."""
    if batch is None or not (batch.position and batch.is_short and batch.of.trains and batch.of.could_drop_last):
        return finding
    if batch.rows not in finding.sizes or finding.rows or finding.changes:
        return finding
    advice = f"give {batch.of.lane.name} drop_last=True"
    return replace(finding, suggestion=", or ".join(filter(None, (finding.suggestion, advice))))


def _spell(origin: BadValue) -> str:
    if origin.is_given:
        return f"{origin.name} is given a NaN that no call of this step has made, so it is in the data"
    where = "the backward of " if origin.is_in_backward else ""
    shapes = spell_shapes([tensor.shape for tensor in origin.call.tensors])
    return f"the first such value comes from {where}{origin.name}, on {shapes}"


def _with_its_shapes(plain: Finding, call: LoopCall) -> Finding:
    shapes = [tensor.shape for tensor in call.tensors]
    if call.usual_shapes is None or shapes == call.usual_shapes or not 0 < len(shapes) <= 3:
        return plain
    change = f"given {spell_shapes(shapes)}, and at first {spell_shapes(call.usual_shapes)}"
    return replace(plain, detail=", ".join(filter(None, (plain.detail, change))))


def _after(plain: Finding, odd: LoopCall) -> Finding:
    return replace(plain, suggestion=f"look at {odd.location}, the first call whose result has other axes than usual")
