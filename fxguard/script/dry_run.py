"""Make attempts at a script until each failure is confirmed or explained away, and the script goes no further."""

from __future__ import annotations

import contextlib
import os
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..confine import landlock, scratch
from ..confine.network import OwnPorts
from ..core.location import Location
from ..errors import UsageError
from ..report.dry_run import DryRunReport
from . import attempt, command, reporting
from .account import Account
from .attempt import Attempt
from .batching import comparison, coverage
from .batching.reruns import Reruns
from .inquiry import Inquiry
from .orders import Budgets, Orders
from .real.parcel import ModelRepairs

#: It is given the account of the process at work, and the attempt's number from 1.
Show = Callable[[Account, int], None]
DEFAULT_TIME_LIMIT = 300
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
    gpus: int | None = None  # of each of the real job's nodes
    is_for_a_real_run: bool = False
    edited: dict[str, bytes] = field(default_factory=dict)  # stands in for these files, by their real paths
    edited_lines: frozenset[Location] = frozenset()


class Verdict(NamedTuple):
    report: DryRunReport
    repairs: tuple[ModelRepairs, ...]  # for each error that has a repair and no `not_repaired`
    accounts: list[Account]  # of all attempts


def investigate(request: DryRunRequest, show: Show = lambda *_: None) -> Verdict:
    """Make a dry run. Raises UsageError if the script cannot start."""
    argv, inquiry = command.resolve(request.words), Inquiry(_first_orders(request))
    attempts: list[Attempt] = []

    def make(orders: Orders) -> Attempt:
        return attempt.make(argv, orders, lambda account: show(account, len(attempts) + 1))

    while not inquiry.is_over:
        made = make(inquiry.orders)
        if not inquiry.starts_afresh(made):
            attempts.append(made)
            inquiry.take(made, is_last=len(attempts) >= request.budgets.attempts)
    has_finished = inquiry.has_finished and attempts[-1].status == 0
    reruns = Reruns(attempts[-1], inquiry.orders, make) if has_finished else None
    miscounted = list(coverage.findings_of(reporting.furthest(attempts).accounts, reruns))
    compared = comparison.compare(reruns) if reruns else comparison.Comparison()
    report = reporting.build(shlex.join(request.words), attempts, inquiry, miscounted, compared)
    return Verdict(report, inquiry.orders.repairs, [account for each in attempts for account in each.accounts])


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
        gpus=request.gpus,
        is_for_a_real_run=request.is_for_a_real_run,
        edited=request.edited,
        edited_lines=request.edited_lines,
        kept_caches=tuple(kept),
        ports=None if request.allows_network else OwnPorts.now(),
        is_guarded=is_guarded,
        deadline=now + request.time_limit,
        end_of_reading=now + request.time_limit * request.budgets.share_for_reading,
    )
