"""Run backward on each path that the code takes. A symbolic run has none."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from ...contract.cover import Cover
from ...contract.records import Trace
from ...isolate.machine import OutOfMemory
from ...record.fake_backward import error_in_backward
from ...record.recorder import NeedsData
from ..ledger import Hidden, Ledger

_FIRST_SYMBOLIC_SIZE = 2


def examine_backward(ledger: Ledger, symbolic: Cover) -> list[Hidden]:
    """The failure that a class of sizes has in backward. Raises NeedsData if only real runs can tell its sizes."""
    if not ledger.program.training or not symbolic.sizes or symbolic.symptom:
        return []
    size = symbolic.sizes.first
    for wanted in _sizes_to_run(ledger, symbolic):
        with contextlib.suppress(OutOfMemory):
            ledger.run(wanted)
    if real := _real_runs(ledger, symbolic):
        return _raised_on_the_whole_path(ledger, symbolic, real)
    if any(call.is_kernel for call in symbolic.trace.calls):
        ledger.inferred |= symbolic.sizes  # each kernel's own backward is probed alone
        return []
    try:
        error = error_in_backward(ledger.program, size)
    except NeedsData as reason:
        ledger.undecided.append((symbolic.sizes, f"their backward is too large to run, and {reason}"))
        return []
    return [Hidden(symbolic.trace, error, symbolic.sizes, inferred=True)] if error else []


def _sizes_to_run(ledger: Ledger, symbolic: Cover) -> list[int]:
    """One on the path. At its first size two lengths may be equal by chance, so then also the next."""
    ran = {cover.size for cover in _real_runs(ledger, symbolic)}
    wanted = [] if ran else [symbolic.sizes.first]
    edge = symbolic.trace.valid_for.first
    if edge > _FIRST_SYMBOLIC_SIZE and ran.union(wanted) == {edge}:
        wanted += filter(None, [symbolic.sizes.above(edge).first])
    return [size for size in wanted if ledger.runner.can_run(size)]


def _real_runs(ledger: Ledger, symbolic: Cover) -> list[Cover]:
    return [cover for cover in ledger.covers if cover.real and cover.size in symbolic.trace.valid_for]


def _raised_on_the_whole_path(ledger: Ledger, symbolic: Cover, real: list[Cover]) -> list[Hidden]:
    """torch's own ops that raise in backward, as for a tensor that was overwritten, do so at each size of a path."""
    errors = [cover.symptom for cover in real]
    error = errors[0]
    if error is None or not all(other and other.in_backward and other.call is None for other in errors):
        return []
    if ledger.runner.can_afford(symbolic.sizes.last):
        raise NeedsData("it raises in backward")
    return [Hidden(symbolic.trace, replace(error, operands=()), symbolic.sizes, inferred=True)]


def takes_new_path(trace: Trace, others: list[Trace]) -> bool:
    """Whether none of the other runs made calls at the same sites."""
    sites = {call.site for call in trace.calls}
    return all(sites != {call.site for call in other.calls} for other in others)
