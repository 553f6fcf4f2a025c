"""Decide every point in one mode: by symbolic runs where the model allows, and the rest by probing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ...contract.cover import Cover, Failure
from ...contract.kernel import Kernel
from ...contract.records import Case
from ...core.clock import OutOfTime
from ...errors import UsageError
from ...grid import BATCH_AXIS
from ...inputs.loader.samples import LoaderRaised
from ...isolate import machine
from ...record.recorder import NeedsData
from ...sizes import SizeSet, union
from ..strategies.grid_probes import cover_by_probing
from ..strategies.grid_shapes import cover_by_proof
from ..sweep import Sweep
from .ledger import GridLedger
from .runner import PointRunner

_NOT_SHOWN = "only runs point by point can tell, and they are too large or follow no pattern"


@dataclass(frozen=True, eq=False)
class GridSweep:
    """What is known of one program at each point. The batch sizes are those that one replica sees."""

    runner: PointRunner
    points: SizeSet
    covers: tuple[Cover, ...] = ()  # the example's comes first
    failures: tuple[Failure, ...] = ()
    undecided: tuple[tuple[SizeSet, str], ...] = ()  # each with its reason
    inferred: SizeSet = field(default_factory=SizeSet)
    kernel_rows: Mapping[Kernel, int] = field(default_factory=dict)
    left_out: SizeSet = field(default_factory=SizeSet)  # no batch has them, and shapes did not speak for them


def sweep_grid(runner: PointRunner, line: Sweep, points: SizeSet) -> GridSweep:
    """`line` is the sweep at the example's lengths."""
    example = runner.cover(line.covers[0].trace, SizeSet())
    if line.runner.reference is None:  # the line says why, and that holds at every length
        return GridSweep(runner, points, (example,), undecided=((points, "the example itself could not be run"),))
    excused = points & runner.grid.box({BATCH_AXIS: _excused(line)})
    ledger = GridLedger(runner, points - excused)
    reason = _decide(ledger, line)
    covers = (ledger.by_trace.pop(example.trace, example), *ledger.by_trace.values())
    failures = [cover.failure for cover in covers if cover.failure and cover.sizes]
    left_out = ledger.left - runner.runnable
    undecided = [(ledger.left - left_out, reason)]
    if runner.without_engine:
        undecided.append((points - SizeSet(runner.real), runner.without_engine))
    kernel_rows: Mapping[Kernel, int] = {}
    try:
        hidden, unknown, kernel_rows = line.runner.kernels.examine([c for c in covers if not c.symptom], runner.clock)
        failures += hidden
        undecided += unknown
    except (OutOfTime, machine.OutOfMemory, machine.OwnError, Exception) as error:
        undecided.append((points, machine.reason(error, "probing a kernel")))
    inferred = ledger.inferred | excused | union(failure.sizes for failure in failures if failure.inferred)
    inferred -= SizeSet(runner.real) | ledger.left
    return GridSweep(runner, points, covers, tuple(failures), tuple(undecided), inferred, kernel_rows, left_out)


def _excused(line: Sweep) -> SizeSet:
    """The batch sizes at which a run of ours fails, and the job's own would not. Other lengths would fail alike."""
    plain = [cover for cover in line.covers if cover.case == Case(cover.size)]
    return union(cover.sizes - cover.failure.sizes for cover in plain if cover.failure)


def _decide(ledger: GridLedger, line: Sweep) -> str:
    """Gives the reason for any points that are left."""
    runner, example = ledger.runner, ledger.runner.program.example
    assert example.axis_layout is not None
    fakeable = not any(cover.trace.needs_data for cover in line.covers) and not example.lists and example.regular
    try:
        with machine.watching():
            if fakeable and example.axis_layout.regular and not runner.proves_nothing:
                try:
                    cover_by_proof(ledger)
                except NeedsData:
                    runner.proves_nothing = not runner.proofs
            if ledger.left & runner.runnable:
                cover_by_probing(ledger, line.covers, fakeable)
    except LoaderRaised as error:
        return str(error)
    except UsageError:
        raise
    except (OutOfTime, machine.OutOfMemory, machine.OwnError, Exception) as error:
        return machine.reason(error, "the other lengths")
    if runner.program.is_meta:
        return "the model has no data on the meta device, and shapes alone cannot tell"
    return _NOT_SHOWN if runner.clock.left > 0 else machine.reason(OutOfTime(), "the other lengths")
