"""Which sizes fail, remain, are accepted or are undecided. The same reckoning serves for the points of a grid."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from ..contract.records import Kind
from ..sizes import SizeSet, union
from .claims import Claim
from .job import Job
from .rounds import Diagnosis, Round

Doubt = tuple[SizeSet, str]
_HIDE_WHAT_FOLLOWS = (Kind.RAISES, Kind.NON_FINITE, Kind.LOADER)


class Measure(NamedTuple):
    """Reads either the requested batch sizes or the requested points."""

    of_claim: Callable[[Claim], SizeSet]
    doubts: Callable[[Round], Iterable[Doubt]]
    everything: SizeSet


class Verdicts(NamedTuple):
    failing: SizeSet
    remaining: SizeSet
    accepted: SizeSet
    undecided: SizeSet  # some of these may remain too
    reason: str


def settle(diagnosis: Diagnosis, transformed: bool, measure: Measure) -> Verdicts:
    first, last = diagnosis.rounds[0], diagnosis.rounds[-1]
    errors = [claim for claim in diagnosis.claims if not claim.fault.warning]
    left = [claim for claim in last.claims if not claim.fault.warning] + diagnosis.looked_behind
    excused = {claim for claim in (left if transformed else errors) if claim.accepted}
    accepted = union(map(measure.of_claim, excused))

    def counted(claims: Sequence[Claim]) -> SizeSet:
        return union(measure.of_claim(claim) for claim in claims if not claim.fault.warning and claim not in excused)

    own_errors = [(measure.everything, error) for error in diagnosis.errors]
    unshown = union(sizes for sizes, _ in (*measure.doubts(first), *own_errors))
    failing = counted(first.claims) | (counted(errors) & (unshown | accepted))
    doubts = [*measure.doubts(last if transformed else first), *own_errors]
    doubts += [(sizes & accepted, reason) for sizes, reason in measure.doubts(last)]
    doubts += _behind_accepted(diagnosis, measure)
    reason = "; ".join(dict.fromkeys(reason for sizes, reason in doubts if sizes))
    undecided = union(sizes for sizes, _ in doubts)
    return Verdicts(failing, counted(left) if transformed else failing, accepted, undecided, reason)


def _behind_accepted(diagnosis: Diagnosis, measure: Measure) -> Iterator[Doubt]:
    """An accepted fault that is still there in the last round has ended each run, or spoilt its values."""
    last = diagnosis.rounds[-1]
    for claim in last.claims:
        if claim.accepted and not claim.fault.warning and _hides_code(claim, diagnosis.job):
            where = f"the accepted {claim.rule.code} at {diagnosis.job.places.of(claim.fault).location}"
            yield measure.of_claim(claim), f"what follows {where} cannot run there, so check only sizes that you use"


def _hides_code(claim: Claim, job: Job) -> bool:
    """Nothing follows only the call whose result the model's own forward returns."""
    fault, expression = claim.fault, job.places.of(claim.fault).expression
    is_outermost = job.stepper is None and not fault.site.module and len(fault.site.steps) == 1
    is_last = is_outermost and fault.site.method == "forward" and expression is not None and expression.is_returned
    hiding = [failure for failure in fault.explains if failure.kind in _HIDE_WHAT_FOLLOWS]
    return any(not is_last or failure.site != fault.site or failure.run.case.before for failure in hiding)
