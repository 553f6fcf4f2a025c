"""Decide every size in one mode: by symbolic runs where the model allows, and otherwise by probing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..batches import Batches
from ..contract.cover import Basis, Cover, Failure
from ..contract.kernel import Kernel
from ..contract.records import Case, Trace
from ..core.clock import OutOfTime
from ..errors import UsageError
from ..inputs.loader.data import Data
from ..isolate import machine
from ..record.recorder import NeedsData
from ..record.repeats import refuses_repeats
from ..sizes import SizeSet
from .ledger import Ledger
from .runner import Runner
from .strategies.example import Rejected, anchor
from .strategies.probes import cover_by_probing
from .strategies.rows import vary_rows
from .strategies.samples import run_picks
from .strategies.seeds import vary_seed
from .strategies.sequences import follow_state
from .strategies.shapes import cover_symbolically


@dataclass(frozen=True, eq=False)
class Sweep:
    """What is known of one program at each size. The sizes are those that one replica sees."""

    runner: Runner  # makes any further runs; a later round has its own
    covers: tuple[Cover, ...]  # the example's comes first
    failures: tuple[Failure, ...] = ()
    undecided: tuple[tuple[SizeSet, str], ...] = ()  # each with its reason
    kernel_rows: Mapping[Kernel, int] = field(default_factory=dict)  # the most that the covers give each kernel
    values_inferred: SizeSet = field(default_factory=SizeSet)  # see Ledger.inferred
    later_failures: tuple[Failure, ...] = ()  # those that show only after other steps
    followed_by_inference: SizeSet = field(default_factory=SizeSet)  # their state was not followed until it repeats

    @property
    def training(self) -> bool:
        return self.runner.program.training


def sweep(runner: Runner, batches: Batches, data: Data | None = None) -> Sweep:
    """Raises Rejected if the model fails on the example, and at other sizes too."""
    sizes = batches.local
    ledger = Ledger(runner, sizes)
    try:
        _decide(ledger, batches, data)
    except (Rejected, UsageError):
        raise
    except NeedsData as reason:  # a model on the meta device
        if not ledger.by_trace and reason.trace:
            ledger.enter(runner.cover(reason.trace), ())
        ledger.give_up(f"the model has no data on the meta device, and {reason}")
    except OutOfTime as error:
        ledger.undecided.append((ledger.unshown(), machine.reason(error, ledger.other_data or "the sweep")))
    except machine.OutOfMemory as error:
        ledger.give_up(f"a run that the others depend on ran out of memory ({error}); pass a smaller example")
    except (machine.OwnError, Exception) as error:
        ledger.undecided.append((sizes, machine.reason(error, "the sweep")))
    for size, why in runner.without_engine.items():
        ledger.undecided.append(((sizes.above(size) - ledger.really_run()) | (sizes & [size]), why))
    nothing = Cover(Trace(Case(ledger.example.size), runner.program.training, real=False), SizeSet(), Basis.PROVEN)
    covers = tuple(ledger.covers) or (nothing,)
    failures = [cover.failure for cover in covers if cover.failure and cover.failure.sizes]
    failures += ledger.hidden_failures()
    kernel_rows: Mapping[Kernel, int] = {}
    try:
        hidden, undecided, kernel_rows = runner.kernels.examine(covers, runner.clock)
        failures += hidden
        ledger.undecided += undecided
    except (OutOfTime, machine.OutOfMemory, machine.OwnError, Exception) as error:
        ledger.undecided.append((sizes, machine.reason(error, "probing a kernel")))
    inferred = ledger.inferred - ledger.really_run()
    return Sweep(
        runner, covers, tuple(failures), tuple(ledger.undecided), kernel_rows, inferred, tuple(ledger.later_failures),
        ledger.followed_by_inference,
    )  # fmt: skip


def failing_everywhere(runner: Runner, cover: Cover, sizes: SizeSet) -> Sweep:
    """For a program that a repair has broken on the example itself."""
    cover = replace(cover, fails_at=sizes)
    assert cover.failure is not None
    return Sweep(runner, (cover,), (cover.failure,))


def _decide(ledger: Ledger, batches: Batches, data: Data | None) -> None:
    with machine.watching():
        if not anchor(ledger):
            return
        if not vary_rows(ledger, data):
            _cover_sizes(ledger)
            _excuse_repeats(ledger)
            vary_seed(ledger)
        lengths = run_picks(ledger, data, batches.replicas > 1) if data and not ledger.program.is_meta else []
        if batches.replicas == 1:  # each step has new replicas, which keep nothing that they rebind
            follow_state(ledger, batches, lengths)


def _excuse_repeats(ledger: Ledger) -> None:
    """A model may insist that its rows differ. Then it is our batch that fails, and not the size."""
    for cover in ledger.covers:
        if cover.sizes and refuses_repeats(ledger.example, cover.trace):
            ledger.enter(cover, fails_at=SizeSet())
            reason = "the model refuses repeated rows: pass a function that makes an example of any size"
            ledger.undecided.append((cover.sizes, reason))


def _cover_sizes(ledger: Ledger) -> None:
    runner, example, is_meta = ledger.runner, ledger.example, ledger.program.is_meta
    fakeable = not any(cover.trace.needs_data for cover in ledger.covers) and not example.lists
    if fakeable and example.can_be_symbolic and not runner.has_many_classes:
        try:
            if cover_symbolically(ledger):
                return
            runner.has_many_classes = True
        except NeedsData:
            if is_meta:
                raise
            fakeable = False
    cover_by_probing(ledger, fakeable and (example.regular or is_meta))
