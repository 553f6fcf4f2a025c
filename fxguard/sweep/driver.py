"""Run strategies in turn, and enter what they yield. Only this file decides what unfinished work leaves undecided."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence

from ..contract.points import Points
from ..core.clock import OutOfTime
from ..core.progress import decisions
from ..core.shortcuts import Declined
from ..errors import UsageError
from ..inputs.loader.samples import LoaderRaised
from ..isolate import machine
from ..record.recorder import NeedsData
from .entries import Entry, Fact, Part, Unknown, in_words
from .ledger import Ledger
from .result import Sweep
from .runner import Runner
from .strategies.example import Rejected
from .strategies.strategy import Strategy

#: What may stop work that has nothing wrong with it. Any other error is fxguard's own.
_OBSTACLES = (OutOfTime, machine.OutOfMemory, NeedsData, LoaderRaised)


def drive(strategies: Sequence[Strategy], runner: Runner, ledger: Ledger) -> Sweep:
    """Run each strategy, whether or not those before it have finished. With no reference, only the first can run.

    Raises Rejected if the model fails on the example and at other sizes too, and UsageError for a bad example.
    """
    mode, repairs = "training" if runner.program.training else "eval", len(runner.program.plan)
    decisions.debug("a sweep of %s in %s mode, with %d repairs in place", ledger.points, mode, repairs)
    for strategy in strategies:
        error = _enter_all(strategy.run(runner, ledger), strategy.name, runner, ledger)
        if error is not None:
            _give_up(error, strategy.name, strategy.at_stake.points(ledger), runner, ledger)
        if not runner.has_reference:
            break
    return ledger.close(runner)


def _enter_all(entries: Iterable[Entry], work: str, runner: Runner, ledger: Ledger) -> BaseException | None:
    """Add a strategy's entries to the ledger as they come. Returns the error that has stopped it, if one has."""
    try:
        with machine.watching():
            for entry in entries:
                if isinstance(entry, Part):
                    if error := _enter_all(entry.entries, entry.name, runner, ledger):
                        _give_up(error, entry.name, entry.points, runner, ledger)
                elif isinstance(entry, Declined):
                    decisions.debug("%s: declined, since %s", work, entry.reason)
                else:
                    _enter(entry, work, ledger)
    except (*_OBSTACLES, machine.OwnError, Exception) as stop:
        is_about_the_loader = isinstance(stop, LoaderRaised) and runner.has_reference
        if isinstance(stop, (Rejected, UsageError)) and not is_about_the_loader:
            raise
        return stop.with_traceback(None)  # its frames would keep the run's tensors
    return None


def _give_up(error: BaseException, work: str, at_stake: Points, runner: Runner, ledger: Ledger) -> None:
    """Leave undecided what unfinished work might have found a fault at."""
    # After an error of our own, or with no reference to judge runs by, nothing that was entered can be trusted.
    entries_hold = isinstance(error, _OBSTACLES) and runner.has_reference
    points = at_stake - ledger.undecided if entries_hold else ledger.points
    _enter(Unknown(points, _reason(error, work, runner)), work, ledger)


def _reason(error: BaseException, work: str, runner: Runner) -> str:
    if isinstance(error, NeedsData) and runner.program.is_meta:
        return f"the model has no data on the meta device, and {error}"
    if isinstance(error, LoaderRaised):
        return str(error)
    if isinstance(error, machine.OutOfMemory) and not runner.has_reference:
        return f"{machine.reason(error, 'a run that the others depend on')}; pass a smaller example"
    return machine.reason(error, work)


def _enter(entry: Fact, work: str, ledger: Ledger) -> None:
    news = ledger.add(entry)
    if news is not None and decisions.isEnabledFor(logging.DEBUG):
        decisions.debug("%s: %s", work, in_words(news))
