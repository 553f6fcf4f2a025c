"""Decide what shapes cannot in one class of the grid, such as where a table of positions ends."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ...contract.cover import Basis, Cover
from ...contract.records import Call, Kind, Role, Value
from ...core import ops
from ...core.formula import BATCH, Dim
from ...grid import BATCH_AXIS
from ...isolate.machine import OutOfMemory
from ...record.replay import Replay
from ...record.value_sensitive import Sensitivity, indices, may_run_off, sensitivity
from ...sizes import SizeSet, union
from ..grid.ledger import GridLedger
from ..grid_pattern import Prober, chart
from ..pattern import UNKNOWN, Probe


def examine_values(ledger: GridLedger, symbolic: Cover) -> SizeSet:
    """Enter the points of a class that fail on their values. Gives those that are shown not to."""
    weak = sensitivity(symbolic)
    if len(weak.raising) < len(weak.sensitive):
        ledger.inferred |= symbolic.sizes
    if ledger.runner.program.is_meta:  # with no values anywhere, only what the size alone may do is in doubt
        return symbolic.sizes - union(map(may_run_off, weak.lookups))
    if not weak.raising:
        return symbolic.sizes
    replay = _excerpt(ledger, symbolic, replace(weak, sensitive=weak.raising))
    if replay is None:
        return SizeSet()
    prober = _prober(ledger, replay)
    speakers = chart(prober, symbolic.sizes, [ledger.grid.axes[0].sizes])
    inferred = symbolic.sizes - _replayed(ledger, replay, SizeSet(prober.probes))
    for label in dict.fromkeys(map(prober.label, speakers)):
        points = union(each for number, each in speakers.items() if prober.label(number) == label)
        if label is None or _confirm(ledger, points, label):
            ledger.inferred |= points & inferred
    return union(points for number, points in speakers.items() if prober.label(number) is None)


def _excerpt(ledger: GridLedger, symbolic: Cover, weak: Sensitivity) -> Replay | None:
    """None if the calls cannot be replayed. Their other operands come from a run of the class's own."""
    runner, grid, replay = ledger.runner, ledger.grid, Replay(symbolic, weak)
    if not (runnable := symbolic.sizes & runner.runnable):
        return None
    number = grid.number(grid.nearest(runnable, runner.usual_point))
    point = grid.point(number)
    if not runner.can_run(number) or replay.cost_at(point, ledger.policy) > ledger.policy.replay_cost:
        return None
    with contextlib.suppress(OutOfMemory, NotImplementedError):  # the latter for a formula that we cannot evaluate
        heard = runner.line.listen(runner.case(number), replay)
        return replay if replay.is_faithful(None if heard.symptom else point) else None
    return None


def _prober(ledger: GridLedger, replay: Replay) -> Prober:
    grid, policy = ledger.grid, ledger.policy

    def cost_at(number: int) -> float:
        return replay.cost_at(grid.point(number), policy)

    def probe(number: int) -> Probe:
        if cost_at(number) <= policy.replay_cost:
            with contextlib.suppress(OutOfMemory):
                mishap = replay.replay(grid.point(number))
                return Probe(mishap and (mishap.call.key, mishap.kind), cost_at(number))
        return Probe(UNKNOWN, 0.0)

    budgets = policy.replay_cost, policy.replay_every_point_cost
    return Prober(grid, probe, cost_at, *budgets, must_reach_the_end=True, policy=policy, clock=ledger.runner.clock)


def _replayed(ledger: GridLedger, replay: Replay, probed: SizeSet) -> SizeSet:
    """The points at which a replay is as good as a run. One that knows no batch speaks for every batch size."""
    if not replay.sensitivity.follows_from_size:
        return SizeSet()
    lengths = [length for value in replay.values for length in value.shape if isinstance(length, Dim)]
    if any(length.formula.has(BATCH) for length in lengths):
        return probed
    return ledger.grid.points(ledger.grid.mask(probed).any(ledger.grid.names.index(BATCH_AXIS), keepdims=True))


def _confirm(ledger: GridLedger, points: SizeSet, label: object) -> bool:
    """Hold a replay's failure against the model, at both ends: the replay's indices may not suit these lengths."""
    runner, runnable = ledger.runner, points & ledger.runner.runnable
    if not runnable or not runner.can_run(runnable.first):
        return False
    ends = [end for end in ledger.grid.far_ends(runnable) if runner.cost_at(end) < ledger.policy.probe_cost]
    with contextlib.suppress(OutOfMemory):
        runs = [runner.run(number) for number in (runnable.first, *filter(runner.can_run, ends))]
        if all(run.symptom and run.symptom.call and (run.symptom.call.key, Kind.RAISES) == label for run in runs):
            ledger.enter(runs[0], points, Basis.PROVEN)
            return True
    return False


def has_lookups(cover: Cover, counted_too: bool = False) -> bool:
    """Whether a table is looked up by stored positions, of which shapes say nothing, or else by counted ones."""
    for call in cover.calls:
        for index, _ in indices(call):
            if any(_cuts_a_table(maker) or (counted_too and maker.name in ops.COUNTS) for maker in index.makers()):
                return True
    return False


def has_tables(cover: Cover) -> bool:
    return has_lookups(cover, counted_too=True) or any(map(_cuts_a_table, cover.calls))


def _cuts_a_table(call: Call) -> bool:
    return call.name in ops.SLICES and len(call.inputs) == 1 and _is_stored(call.inputs[0])


def _is_stored(value: Value) -> bool:
    return value.role in (Role.PARAMETER, Role.BUFFER, Role.ATTRIBUTE)
