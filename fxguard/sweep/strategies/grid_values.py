"""For the proofs of a grid: decide the calls of a class that can raise on their values.

The usual one is a lookup in a table of positions, which ends at some length. Such calls are replayed alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Hashable
from dataclasses import replace

from ...contract.cover import Basis, Cover
from ...contract.points import Points, point_of
from ...contract.records import Call, Case, Kind, Role, Value
from ...core import ops
from ...core.formula import BATCH, Dim
from ...isolate.machine import OutOfMemory
from ...record.replay import Replay
from ...record.value_sensitive import Sensitivity, indices, may_run_off, sensitivity
from ...sizes import union
from ..entries import Entry, Inferred
from ..grid_pattern import GridProber, chart
from ..ledger import Known
from ..pattern import UNKNOWN, Probe
from ..runner import Runner


def examine_values(runner: Runner, known: Known, symbolic: Cover) -> Generator[Entry, None, Points]:
    """Yield the covers of a class's points that fail on their values, and return those that are shown not to."""
    calls, points = sensitivity(symbolic), symbolic.points
    if len(calls.raising) < len(calls.sensitive):  # the others can only go wrong silently, and are not replayed
        yield Inferred(points)
    if runner.program.is_meta:  # with no values anywhere, only what the size alone may do is in doubt
        return points - Points(points.grid, union(map(may_run_off, calls.lookups)))
    if not calls.raising:
        return points
    replay = _faithful_replay(runner, known, symbolic, replace(calls, sensitive=calls.raising))
    if replay is None:
        return points.none
    prober = _prober(runner, points, replay)
    represented = chart(prober, points, [points.sizes])
    inferred = points - _as_good_as_run(replay, points.among(prober.probes))
    by_label: dict[Hashable, Points] = {}
    for case, alike in represented.items():
        label = prober.probe(case).label
        by_label[label] = alike | by_label.get(label, points.none)
    for label, alike in by_label.items():
        witness = None if label is None else _witness(runner, alike & known.runnable, label)
        if witness:
            yield from known.for_what_is_left(witness, alike, Basis.PROVEN)
        if witness or label is None:
            yield Inferred(alike & inferred)
    return by_label.get(None, points.none)


def _faithful_replay(runner: Runner, known: Known, symbolic: Cover, calls: Sensitivity) -> Replay | None:
    """Record the operands of these calls in a forward within the class. Returns None if they cannot be replayed."""
    grid, policy, replay = symbolic.points.grid, runner.policy, Replay(symbolic, calls)
    if not (runnable := symbolic.points & known.runnable):
        return None
    case = runnable.nearest(point_of(grid, runner.reference.case))
    if not runner.can_run(case) or replay.cost_at(point_of(grid, case), policy) > policy.replay_cost:
        return None
    with contextlib.suppress(OutOfMemory, NotImplementedError):  # the latter for a formula that we cannot evaluate
        forward = runner.listen(case, replay)
        return replay if replay.is_faithful(None if forward.symptom else point_of(grid, case)) else None
    return None


def _prober(runner: Runner, points: Points, replay: Replay) -> GridProber:
    """Return a prober that replays the calls. A failure's label is its call's key and its kind."""
    grid, policy = points.grid, runner.policy

    def cost_at(case: Case) -> float:
        return replay.cost_at(point_of(grid, case), policy)

    def probe(case: Case) -> Probe:
        if cost_at(case) <= policy.replay_cost:
            with contextlib.suppress(OutOfMemory):
                failure = replay.replay(point_of(grid, case))
                return Probe(failure and (failure.call.key, failure.kind), cost_at(case))
        return Probe(UNKNOWN, 0.0)

    budgets = policy.replay_cost, policy.replay_every_point_cost
    return GridProber(probe, cost_at, *budgets, must_reach_the_end=True, policy=policy, clock=runner.clock)


def _as_good_as_run(replay: Replay, probed: Points) -> Points:
    """Return the points at which a replay proves as much as a run. One with no batch in it speaks for any batch."""
    if not replay.sensitivity.follows_from_size:
        return probed.none
    lengths = [length for value in replay.values for length in value.shape if isinstance(length, Dim)]
    return probed if any(length.formula.has(BATCH) for length in lengths) else probed.at_every_batch_size()


def _witness(runner: Runner, points: Points, label: Hashable) -> Cover | None:
    """Return a run of the model that fails as the replay did, or None unless it does so at both ends of these points.

    The indices that the replay recorded may not suit other lengths.
    """
    if not points or not runner.can_run(points.first):
        return None
    ends = [end for end in points.far_ends() if runner.cost_at(end) < runner.policy.probe_cost and runner.can_run(end)]
    with contextlib.suppress(OutOfMemory):
        runs = [runner.run(case) for case in (points.first, *ends)]
        if all(run.symptom and run.symptom.call and (run.symptom.call.key, Kind.RAISES) == label for run in runs):
            return runs[0]
    return None


def has_lookups(cover: Cover, counted_too: bool = False) -> bool:
    """Whether the run looks up a table by stored positions, of which shapes say nothing.

    With `counted_too`, positions that `arange` or the like has made count as well.
    """
    for call in cover.calls:
        for index, _ in indices(call):
            if any(_cuts_a_table(maker) or (counted_too and maker.name in ops.COUNTS) for maker in index.makers()):
                return True
    return False


def has_tables(cover: Cover) -> bool:
    """Whether the run looks up or slices a stored tensor, which ends at some length."""
    return has_lookups(cover, counted_too=True) or any(map(_cuts_a_table, cover.calls))


def _cuts_a_table(call: Call) -> bool:
    return call.name in ops.SLICES and len(call.inputs) == 1 and _is_stored(call.inputs[0])


def _is_stored(value: Value) -> bool:
    return value.role in (Role.PARAMETER, Role.BUFFER, Role.ATTRIBUTE)
