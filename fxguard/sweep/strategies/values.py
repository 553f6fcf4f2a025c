"""For the strategy of shapes: decide the calls of a class that can fail on their values, such as a lookup in a table.

Those calls are replayed alone at many sizes, which is cheap, and each failure is then held against the model itself.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import replace

from ...contract.cover import Cover
from ...contract.points import Points
from ...contract.records import Call, Case, Kind, Symptom
from ...grid import BATCH_AXIS
from ...isolate.machine import OutOfMemory
from ...record.recorder import NeedsData
from ...record.replay import Replay, ReplayFailure
from ...record.value_sensitive import Sensitivity, sensitivity
from ...sizes import SizeSet
from ..entries import Entry, Hidden, Inferred, Unknown
from ..footprint import largest_where
from ..ledger import Known
from ..pattern import UNKNOWN, Effort, Pattern, Probe, find_pattern
from ..runner import Runner
from .size_class import SizeClass


def examine_values(runner: Runner, known: Known, size_class: SizeClass) -> Iterator[Entry]:
    """Find the failures that a class has in its values. Raises NeedsData if only runs of the whole model can tell."""
    symbolic = size_class.cover
    if not symbolic.points or symbolic.symptom or not (calls := sensitivity(symbolic)).sensitive:
        return
    for end in (symbolic.points.first, symbolic.points.last):
        if runner.can_afford(end) and runner.cost_at(end) < runner.policy.largest_size_cost:
            yield from _try_to_run(runner, end)
    replay = _faithful_replay(runner, known, size_class, calls)
    if replay is None:
        # With no values anywhere, only what the size alone may do is in doubt. The scope says the rest.
        is_in_doubt = calls.lookups if runner.program.is_meta else calls.can_raise
        if is_in_doubt:
            raise NeedsData(_suspicion(calls))
        yield Inferred(symbolic.points)
        return
    pattern, failures = _replay_many_sizes(runner, symbolic.sizes, replay)
    for label, failure in failures.items():
        if points := known.at(pattern.labelled(label, symbolic.sizes)):
            yield from _confirm(runner, symbolic, calls, failure, points)
    unknown = known.at(pattern.labelled(UNKNOWN, symbolic.sizes)) - known.really_run
    if pattern.cut_short:
        yield Unknown(unknown, f"{_suspicion(calls)}, and time ran out for trying it; raise time_limit")
    elif calls.lookups or failures:
        yield Unknown(unknown, f"{_suspicion(calls)}, and these sizes are too many or too large to try")
    # A replay is as good as a run only where the values follow from the size, and not from the data.
    yield Inferred(symbolic.points - known.at(pattern.probes if calls.follows_from_size else ()))


def _suspicion(calls: Sensitivity) -> str:
    call = (calls.raising or calls.sensitive)[0]
    return f"{call.name}() at {call.location} can fail on its values"


def _try_to_run(runner: Runner, case: Case) -> Iterator[Cover]:
    if cover := runner.try_run(case):
        yield cover


def _faithful_replay(runner: Runner, known: Known, size_class: SizeClass, calls: Sensitivity) -> Replay | None:
    """Record the operands of these calls in one forward. Returns None if their replay does not give what they gave."""
    replay = Replay(size_class.cover, calls)
    if runner.program.is_meta or _cost(runner, replay, size_class.cover.sizes.first) > runner.policy.replay_cost:
        return None
    working = [cover.size for cover in size_class.real_runs(known) if cover.case.is_plain and not cover.symptom]
    size = working[0] if working else runner.reference.size
    try:
        runner.listen(Case(size), replay)
        return replay if replay.is_faithful({BATCH_AXIS: size} if working else None) else None
    except (OutOfMemory, NotImplementedError):  # the latter for a number whose formula we cannot evaluate
        return None


def _cost(runner: Runner, replay: Replay, size: int) -> float:
    return replay.cost_at({BATCH_AXIS: size}, runner.policy)


def _replay_many_sizes(runner: Runner, sizes: SizeSet, replay: Replay) -> tuple[Pattern, dict[Hashable, ReplayFailure]]:
    """Return the pattern of the replay's outcomes, and the first failure that had each of its labels."""
    policy, failures = runner.policy, dict[Hashable, ReplayFailure]()

    def probe(size: int) -> Probe:
        if size not in sizes:  # the model takes another path there
            size = sizes.above(size).first or sizes.last
        try:
            failure = replay.replay({BATCH_AXIS: size})
        except OutOfMemory:
            return Probe(UNKNOWN, 0.0)
        label = failure and (failure.call.key, failure.kind)
        if failure:
            failures.setdefault(label, failure)
        return Probe(label, _cost(runner, replay, size))

    largest = largest_where(lambda size: _cost(runner, replay, size) <= policy.replay_cost, sizes.last)
    every_size_cost = policy.replay_every_size_cost if replay.sensitivity.lookups else 0
    effort = Effort(largest, largest, policy.replay_cost, every_size_cost)
    pattern = find_pattern(sizes, probe, effort, policy, runner.clock)
    # A table ends somewhere, however well the smaller sizes went.
    may_run_off = replay.sensitivity.lookups and largest < sizes.last and pattern.probes.get(largest) is None
    return replace(pattern, open_ended=pattern.open_ended and not may_run_off), failures


def _confirm(
    runner: Runner, symbolic: Cover, calls: Sensitivity, failure: ReplayFailure, points: Points
) -> Iterator[Entry]:
    """Hold a replay's failure against the model at the first of its points. Raises NeedsData if they disagree."""
    call, is_inferred = symbolic.trace.by_key[failure.call.key], not calls.follows_from_size
    doubt = f"{call.name}() at {call.location} may fail on its values"
    real = runner.try_run(points.first) if runner.can_run(points.first) else None
    if real is None:
        if failure.kind is Kind.RAISES and failure.call in calls.raising:
            yield Hidden(symbolic.trace, _as_symptom(failure, call), points, is_inferred)
        else:  # the model may yet mask such a value, or work on its other path
            yield Unknown(points, f"{doubt}, and the model is too large to run there")
        return
    yield real
    if not (real.symptom and real.symptom.call and real.symptom.call.key == call.key):
        if runner.can_run(points.last):  # the replay may have been right about all but the boundary
            yield from _try_to_run(runner, points.last)
        raise NeedsData(doubt)
    if failure.kind is Kind.NON_FINITE and real.size - 1 in symbolic.sizes:
        yield from _try_to_run(runner, Case(real.size - 1))  # a replay has no backward, which may overflow sooner
    yield Hidden(symbolic.trace, replace(real.symptom, call=call, operands=call.inputs), points, is_inferred)


def _as_symptom(failure: ReplayFailure, call: Call) -> Symptom:
    return Symptom(Kind.RAISES, failure.message, call.site, call.location, call, call.inputs, failure.error_type)
