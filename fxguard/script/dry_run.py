"""Make attempts at a script until each failure is confirmed or explained away, and the script goes no further.

A failure that follows skipped work is tried again with that work computed. A confirmed one that has a repair is tried
again with the repair, so that the run can go on to the next.
"""

from __future__ import annotations

import contextlib
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..confine import landlock, messages, scratch
from ..confine.network import OwnPorts
from ..errors import UsageError
from ..report.dry_run import DryRunReport
from ..report.model import Finding
from . import attempt, command, doubts, reporting
from .account import Account, Cause, SkippedWork, Stop
from .attempt import Attempt
from .inside import plain_findings
from .orders import Budgets, Orders

DEFAULT_TIME_LIMIT = 300
_GONE = "A failure at {} did not come again when the steps before it were computed, with other random numbers."
_UNGUARDED = (
    "this system has no guard that keeps a script from writing (that takes Linux 5.13 or later, with Landlock). "
    "Python's own writes and torch's would still go to scratch space, but compiled libraries and child processes could "
    "change any of your files. To accept that, pass --unconfined, or set unconfined = true under [tool.fxguard]"
)


@dataclass(frozen=True)
class DryRunRequest:
    words: Sequence[str]
    options: dict[str, Any] = field(default_factory=dict)  # for the engine
    time_limit: float = DEFAULT_TIME_LIMIT
    allows_network: bool = False
    may_be_unconfined: bool = False
    budgets: Budgets = field(default_factory=Budgets)


def dry_run(request: DryRunRequest, show: Callable[[Account, int], None] = lambda *_: None) -> DryRunReport:
    """`show` is given the account of the process at work, and the attempt's number from 1.

    Raises UsageError if the script cannot start.
    """
    argv, orders = command.resolve(request.words), _first_orders(request)
    inquiry = Inquiry(orders)
    attempts: list[Attempt] = []
    while not inquiry.is_over:
        attempts.append(attempt.make(argv, inquiry.orders, lambda account: show(account, len(attempts) + 1)))
        inquiry.take(attempts[-1], is_last=len(attempts) >= request.budgets.attempts)
    name = shlex.join(request.words)
    report = reporting.build(name, attempts, inquiry.findings, inquiry.undecided, inquiry.has_finished, orders)
    return replace(report, notes=(*report.notes, *inquiry.notes))


def _first_orders(request: DryRunRequest) -> Orders:
    if sys.platform == "win32":
        raise UsageError("a dry run needs Linux or macOS: on Windows, run it in WSL")
    is_guarded = bool(landlock.version())
    if not is_guarded and not request.may_be_unconfined:
        raise UsageError(_UNGUARDED)
    downloads = [folder for name, folder in scratch.caches().items() if name in scratch.DOWNLOADS]
    kept = downloads if request.allows_network else []
    for folder in kept:
        with contextlib.suppress(OSError):  # only a folder that is there can be allowed
            os.makedirs(folder, exist_ok=True)
    now = time.time()
    return Orders(
        options=request.options,
        budgets=request.budgets,
        kept_caches=tuple(kept),
        ports=None if request.allows_network else OwnPorts.now(),
        is_guarded=is_guarded,
        deadline=now + request.time_limit,
        end_of_reading=now + request.time_limit * request.budgets.share_for_reading,
    )


class Inquiry:
    """What the attempts so far have shown, and the orders for the next."""

    def __init__(self, orders: Orders) -> None:
        self.orders = orders
        self.findings: list[Finding] = []
        self.notes: list[str] = []
        self.undecided = ""  # why the rest of the script is, if it is
        self.is_over = self.has_finished = False
        self._unconfirmed: Stop | None = None  # which the next attempt is to meet again
        self._repaired: Stop | None = None  # which it is to get past

    def take(self, made: Attempt, is_last: bool) -> None:
        stop = made.stop or _stop_without_account(made)
        unconfirmed, self._unconfirmed = self._unconfirmed, None
        repaired, self._repaired = self._repaired, None
        self.is_over = True
        may_go_on = not is_last and made.seconds < self.orders.deadline - time.time()
        if stop is None and made.status is None:
            self._run_out_of_time(made, unconfirmed)
        elif stop is None:
            self.has_finished = True
            self.notes += [_GONE.format(unconfirmed.finding.location)] if unconfirmed else []
            self.undecided = "" if made.working else _why_no_model(made)
        elif stop.cause is Cause.USAGE:
            raise UsageError(_with_last_words(stop.reason, made.log))
        elif stop.cause is Cause.UNDECIDED:
            self.undecided = stop.reason
        elif doubts.is_about_a_file(stop) and messages.tells_of_a_denial(made.log):
            self.undecided = (
                f"it fails at {stop.finding.location} for want of a file, after a program was denied a write"
            )
        elif repaired and repaired.is_like(stop) and repaired.step == stop.step:
            self._withdraw_repair(repaired)
        elif self._needs_no_confirming(stop):
            self._confirm(stop, may_go_on)
        elif unconfirmed and unconfirmed.is_like(stop) and not stop.skipped.is_in_this_step:
            self._judge(stop, may_go_on)
        elif may_go_on:
            self._try_again(stop)
        else:
            self._judge(stop, may_go_on=False)

    def _needs_no_confirming(self, stop: Stop) -> bool:
        """Nothing was skipped, or the same fault has shown apart from the script: in the engine, or in one sample."""
        if stop.cause is Cause.NOT_FINITE:
            return not stop.skipped.work and stop.step in self.orders.traced
        is_by_size = stop.explained is not None and not stop.explained.rows and not stop.skipped.is_in_this_step
        return not stop.skipped.work or is_by_size or stop.finding.sample is not None

    def _try_again(self, stop: Stop) -> None:
        orders = self.orders
        if stop.skipped.work:
            orders = replace(orders, computed=(*orders.computed, _stretch(stop.step, stop.skipped, orders.budgets)))
        if stop.cause is Cause.NOT_FINITE:
            orders = replace(orders, traced=orders.traced | {stop.step})
        self.orders = orders
        self._unconfirmed, self.is_over = stop, False

    def _judge(self, stop: Stop, may_go_on: bool) -> None:
        """For a failure that only follows skipped work."""
        doubt = doubts.about(stop) if stop.skipped.work else ""
        if doubt:
            plain = stop.plain
            assert plain is not None
            what = plain.error if stop.cause is Cause.RAISES else plain.message.lower()
            self.undecided = f"it fails at {plain.location} ({what}), {plain.when.partition('. ')[0]}, but {doubt}"
        else:
            self._confirm(stop, may_go_on)

    def _confirm(self, stop: Stop, may_go_on: bool) -> None:
        finding, orders = stop.finding, self.orders
        self.findings.append(finding)
        if not finding.repair or not may_go_on:
            return
        if not stop.is_in_the_loop:
            self.orders = replace(orders, repaired=orders.repaired | {stop.cause_step})
        elif finding.rule in ("squeeze", "single-index"):
            self.orders = replace(orders, kept_axes=orders.kept_axes | {finding.location})
        self._repaired, self.is_over = stop, self.orders == orders

    def _withdraw_repair(self, stop: Stop) -> None:
        """The script has failed in the same way with the repair in place, so the rule may have named a wrong cause."""
        assert stop.plain is not None
        is_at_its_line = stop.finding.location == stop.plain.location
        self.findings[-1] = replace(stop.finding, repair="") if is_at_its_line else stop.plain

    def _run_out_of_time(self, made: Attempt, unconfirmed: Stop | None) -> None:
        account = made.latest
        if unconfirmed and (account is None or account.steps <= unconfirmed.step + 1):
            self._judge(unconfirmed, may_go_on=False)
            return
        places = [account.moment, f"at {account.line}" if account.line else ""] if account else []
        where = ", ".join(filter(None, places))
        self.undecided = f"time ran out {where}".strip() + "; --time-limit gives it longer"


def _stretch(step: int, skipped: SkippedWork, budgets: Budgets) -> range:
    """Return the steps to compute, so as to meet a failure again: all, or as many of the last ones as is affordable."""
    if skipped.work <= budgets.whole_work:  # with other random numbers, the failure may come a little later
        return range(step + 1 + max(step - skipped.start_of_pass, step // 10))
    budget = budgets.training_stretch_work if skipped.trains else budgets.scoring_stretch_work
    count = max(int(budget / max(skipped.work_of_a_step, 1)), 1)
    return range(max(step - count, min(skipped.start_of_pass, step - 1), 0), step + 1)


def _stop_without_account(made: Attempt) -> Stop | None:
    """Return the stop for a command that has failed with no error that a process of it could tell of."""
    if not made.status:
        return None
    account = made.latest
    if made.status < 0 or made.crashed_at:
        ending = signal.strsignal(-made.status) if made.status < 0 else f"exit status {made.status}"
        line = made.crashed_at or (account and account.line)
        if not made.crashed_at or account is None or account.steps_replayed:
            return Stop(Cause.UNDECIDED, f"the script was killed ({ending}){f' near {line}' if line else ''}")
        message = "The script kills the interpreter"
        return Stop(
            Cause.RAISES, plain=plain_findings.at(made.crashed_at, message, str(ending), account.moment, account.steps)
        )
    if messages.tells_of_a_denial(made.log):
        return Stop(Cause.UNDECIDED, "a program other than Python needs to write, which a dry run does not allow")
    if account is None or not made.working:
        return Stop(Cause.USAGE, f"the command ends with status {made.status} before it calls a model")
    return Stop(Cause.UNDECIDED, f"the command ends with status {made.status}, {account.moment}, and raises no error")


def _why_no_model(made: Attempt) -> str:
    if not made.accounts:
        return "the command started no Python that fxguard could join, which one with -I, -E or -S cannot be"
    return "the script ended without calling a model"


def _with_last_words(reason: str, log: str) -> str:
    """What a script prints last, as it refuses its arguments, is the cause."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    return f"{reason}: {lines[-1]}" if lines and "before it calls a model" in reason else reason
