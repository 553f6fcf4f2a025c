"""Which sizes fail, remain, are accepted or are undecided. The same reckoning serves for the points of a grid."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..contract.points import Points, union_of
from ..contract.records import Kind
from ..sweep.entries import Unknown
from .claims import Claim
from .job import Job
from .rounds import Diagnosis, Round
from .space import Space

_HIDE_WHAT_FOLLOWS = (Kind.RAISES, Kind.NON_FINITE, Kind.LOADER)
_FAILS_ONCE_REPAIRED = "they fail with the repairs in place, so the original may fail there too"


class _View(NamedTuple):
    """Reads a diagnosis in the requested points of one grid: that of the batch, or that of all axes."""

    of_claim: Callable[[Claim], Points]
    undecided_in: Callable[[Round], Iterable[Unknown]]
    everything: Points


class Verdicts(NamedTuple):
    failing: Points  # in the original
    remaining: Points  # after any repairs
    accepted: Points
    undecided: Points  # some of these may remain too
    reason: str


def of_batch_sizes(diagnosis: Diagnosis, transformed: bool) -> Verdicts:
    batches = diagnosis.job.batches

    def undecided_in(round_: Round) -> Iterator[Unknown]:
        for entry in round_.undecided:
            yield Unknown(Points.of_sizes(batches.containing(entry.points.sizes)), entry.reason)

    view = _View(lambda claim: Points.of_sizes(claim.sizes), undecided_in, Points.of_sizes(batches.requested))
    return _settle(diagnosis, transformed, view)


def of_points(diagnosis: Diagnosis, transformed: bool, space: Space) -> Verdicts:
    view = _View(lambda claim: claim.points, lambda round_: round_.undecided_points, space.points)
    return _settle(diagnosis, transformed, view)


def _settle(diagnosis: Diagnosis, transformed: bool, view: _View) -> Verdicts:
    """Give each point its verdict. The first round speaks for the original, and the last for the patched model."""
    first, last = diagnosis.rounds[0], diagnosis.rounds[-1]
    errors = [claim for claim in diagnosis.claims if not claim.fault.warning]
    left = [claim for claim in last.claims if not claim.fault.warning] + diagnosis.looked_behind
    excused = {claim for claim in (left if transformed else errors) if claim.accepted}
    accepted = union_of(map(view.of_claim, excused))

    def counted(claims: Sequence[Claim]) -> Points:
        return union_of(view.of_claim(claim) for claim in claims if not claim.fault.warning and claim not in excused)

    everywhere = [Unknown(view.everything, reason) for reason in (*diagnosis.errors, *diagnosis.doubts)]
    # A later round's fault shows that the original fails, too, where the first round could not tell.
    open_at_first = union_of(entry.points for entry in (*view.undecided_in(first), *everywhere))
    failing = counted(first.claims) | (counted(errors) & (open_at_first | accepted))
    doubts = [*view.undecided_in(last if transformed else first), *everywhere]
    doubts += [Unknown(entry.points & accepted, entry.reason) for entry in view.undecided_in(last)]
    doubts += _behind_accepted(diagnosis, view)
    if not transformed:
        doubts.append(Unknown(counted(errors) - failing, _FAILS_ONCE_REPAIRED))
    reason = "; ".join(dict.fromkeys(entry.reason for entry in doubts if entry.points))
    undecided = union_of(entry.points for entry in doubts)
    return Verdicts(failing, counted(left) if transformed else failing, accepted, undecided, reason)


def _behind_accepted(diagnosis: Diagnosis, view: _View) -> Iterator[Unknown]:
    """Yield the points of each accepted fault that still ends its runs in the last round, or spoils their values."""
    for claim in diagnosis.rounds[-1].claims:
        if claim.accepted and not claim.fault.warning and _hides_code(claim, diagnosis.job):
            where = f"the accepted {claim.rule.code} at {diagnosis.job.places.of(claim.fault).location}"
            reason = f"what follows {where} cannot run there, so check only sizes that you use"
            yield Unknown(view.of_claim(claim), reason)


def _hides_code(claim: Claim, job: Job) -> bool:
    """Whether code follows the fault. None does only after the call whose result the model's own forward returns."""
    fault, expression = claim.fault, job.places.of(claim.fault).expression
    is_outermost = job.stepper is None and not fault.site.module and len(fault.site.steps) == 1
    is_last = is_outermost and fault.site.method == "forward" and expression is not None and expression.is_returned
    hiding = [failure for failure in fault.explains if failure.kind in _HIDE_WHAT_FOLLOWS]
    return any(not is_last or failure.site != fault.site or failure.run.case.before for failure in hiding)
