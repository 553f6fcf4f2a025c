"""Decide what shapes cannot: the calls of a symbolic run that can fail on their values."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ...contract.cover import Cover
from ...contract.records import Case, Kind, Symptom
from ...grid import BATCH_AXIS
from ...isolate.machine import OutOfMemory
from ...record.recorder import NeedsData
from ...record.replay import Replay, ReplayFailure
from ...record.value_sensitive import Sensitivity, sensitivity
from ...sizes import SizeSet
from ..footprint import largest_where
from ..ledger import Hidden, Ledger
from ..pattern import UNKNOWN, Effort, Pattern, Probe, find_pattern


def examine_values(ledger: Ledger, symbolic: Cover) -> list[Hidden]:
    """The failures that a class of sizes has in its values. Raises NeedsData if only runs of the model can tell."""
    if not symbolic.sizes or symbolic.symptom or not (weak := sensitivity(symbolic)).sensitive:
        return []
    _run_the_ends(ledger, symbolic.sizes)
    replay = _excerpt(ledger, symbolic, weak)
    if replay is None:
        _do_without_replays(ledger, symbolic, weak)
        return []
    pattern, mishaps = _replay(ledger, symbolic.sizes, replay)
    hidden = []
    for label, mishap in mishaps.items():
        if sizes := pattern.labelled(label, symbolic.sizes):
            hidden += _confirm(ledger, symbolic, replay, mishap, sizes)
    unknown = pattern.labelled(UNKNOWN, symbolic.sizes) - ledger.really_run()
    if pattern.cut_short:
        ledger.undecided.append((unknown, f"{_spell(weak)}, and time ran out for trying it; raise time_limit"))
    elif weak.lookups or mishaps:
        ledger.undecided.append((unknown, f"{_spell(weak)}, and these sizes are too many or too large to try"))
    ledger.inferred |= symbolic.sizes - pattern.probes if weak.follows_from_size else symbolic.sizes
    return hidden


def _spell(weak: Sensitivity) -> str:
    call = (weak.raising or weak.sensitive)[0]
    return f"{call.name}() at {call.location} can fail on its values"


def _run_the_ends(ledger: Ledger, sizes: SizeSet) -> None:
    for size in (sizes.first, sizes.last):
        if ledger.runner.can_afford(size) and ledger.runner.cost_at(size) < ledger.policy.largest_size_cost:
            with contextlib.suppress(OutOfMemory):
                ledger.run(size)


def _working(ledger: Ledger, symbolic: Cover) -> list[int]:
    """The sizes of this class at which the model has really run, and worked."""
    plain = [cover for cover in ledger.covers if cover.real and cover.case == Case(cover.size) and not cover.symptom]
    return [cover.size for cover in plain if cover.size in symbolic.trace.valid_for]


def _excerpt(ledger: Ledger, symbolic: Cover, weak: Sensitivity) -> Replay | None:
    """None if the calls cannot be replayed."""
    replay, working = Replay(symbolic, weak), _working(ledger, symbolic)
    if ledger.program.is_meta or _cost(ledger, replay, symbolic.sizes.first) > ledger.policy.replay_cost:
        return None
    size = working[0] if working else ledger.reference.size
    try:
        ledger.runner.listen(Case(size), replay)
        return replay if replay.is_faithful({BATCH_AXIS: size} if working else None) else None
    except (OutOfMemory, NotImplementedError):  # the latter for a number whose formula we cannot evaluate
        return None


def _do_without_replays(ledger: Ledger, symbolic: Cover, weak: Sensitivity) -> None:
    # With no values anywhere, only what the size alone may do is in doubt. The scope says the rest.
    if weak.lookups if ledger.program.is_meta else weak.can_raise:
        raise NeedsData(_spell(weak))
    ledger.inferred |= symbolic.sizes


def _cost(ledger: Ledger, replay: Replay, size: int) -> float:
    return replay.cost_at({BATCH_AXIS: size}, ledger.policy)


def _replay(ledger: Ledger, sizes: SizeSet, replay: Replay) -> tuple[Pattern, dict[object, ReplayFailure]]:
    policy, mishaps = ledger.policy, dict[object, ReplayFailure]()

    def probe(size: int) -> Probe:
        if size not in sizes:  # the model takes another path there
            size = sizes.above(size).first or sizes.last
        try:
            mishap = replay.replay({BATCH_AXIS: size})
        except OutOfMemory:
            return Probe(UNKNOWN, 0.0)
        label = mishap and (mishap.call.key, mishap.kind)
        if mishap:
            mishaps.setdefault(label, mishap)
        return Probe(label, _cost(ledger, replay, size))

    largest = largest_where(lambda size: _cost(ledger, replay, size) <= policy.replay_cost, sizes.last)
    every_size_cost = policy.replay_every_size_cost if replay.sensitivity.lookups else 0
    effort = Effort(largest, largest, policy.replay_cost, every_size_cost)
    pattern = find_pattern(sizes, probe, effort, policy, ledger.clock)
    # A table ends somewhere, however well the smaller sizes went.
    runs_off = replay.sensitivity.lookups and largest < sizes.last and pattern.probes.get(largest) is None
    return replace(pattern, open_ended=pattern.open_ended and not runs_off), mishaps


def _confirm(ledger: Ledger, symbolic: Cover, replay: Replay, mishap: ReplayFailure, sizes: SizeSet) -> list[Hidden]:
    """Hold a replay's failure against the model, where that is small enough to run."""
    call, is_inferred = symbolic.trace.by_key[mishap.call.key], not replay.sensitivity.follows_from_size
    doubt = f"{call.name}() at {call.location} may fail on its values"
    real = None
    if ledger.runner.can_run(sizes.first):
        with contextlib.suppress(OutOfMemory):
            real = ledger.run(sizes.first)
    if real is not None:
        if not (real.symptom and real.symptom.call and real.symptom.call.key == call.key):
            if ledger.runner.can_run(sizes.last):  # the replay may have been right about all but the boundary
                with contextlib.suppress(OutOfMemory):
                    ledger.run(sizes.last)
            raise NeedsData(doubt)
        if mishap.kind is Kind.NON_FINITE and sizes.first - 1 in symbolic.sizes:
            with contextlib.suppress(OutOfMemory):  # a replay has no backward, which may overflow sooner
                ledger.run(sizes.first - 1)
        symptom = replace(real.symptom, call=call, operands=call.inputs)
    elif mishap.kind is Kind.RAISES and mishap.call in replay.sensitivity.raising:
        symptom = Symptom(Kind.RAISES, mishap.message, call.site, call.location, call, call.inputs, mishap.error_type)
    else:  # the model may yet mask such a value, or work on its other path
        ledger.undecided.append((sizes, f"{doubt}, and the model is too large to run there"))
        return []
    return [Hidden(symbolic.trace, symptom, sizes, is_inferred)]
