"""Look at a running attempt a few times each second, until it has ended or must be ended."""

from __future__ import annotations

import contextlib
import os
import pickle
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from ..core.policy import MIB
from . import processes
from .account import Account, Cause, Stop
from .inside.process import ACCOUNTS, SLEEPER
from .orders import Orders
from .ranks import limits, nodes
from .ranks.referee import Referee

_POLLING = 0.25  # seconds
_TO_SHUT_DOWN = 3  # seconds, for a process that has failed
_FOR_OTHER_RANKS = 20  # seconds in which they may come to a stand, once one has failed
_TO_JOIN = 5  # seconds in which no process works, after which the ranks that are missing will not come
_IDLE = 0.03  # the share of a core that a process uses while it waits
_LONGEST_LOG = 16 * MIB  # past this, the log starts again
_ALL_NODES = "To check all of them, start each node's command from one shell script, with & and wait"


def read_accounts(folder: Path) -> list[Account]:
    return [pickle.loads(file.read_bytes()) for file in sorted((folder / ACCOUNTS).glob("*.account"))]


class Following:
    def __init__(
        self,
        copies: list[subprocess.Popen[bytes]],
        folder: Path,
        orders: Orders,
        referee: Referee,
        spared: set[psutil.Process],
    ) -> None:
        """`copies` are the command's processes. The `spared` are other descendants of this one."""
        self.copies, self.folder, self.orders, self.referee, self.spared = copies, folder, orders, referee, spared
        self._used: dict[int, float] = {}  # each process's seconds of the CPU, when one was last seen at work
        self._idle_since = 0.0

    def to_the_end(self, show: Callable[[Account], None]) -> tuple[int | None, Stop | None]:
        """Return the command's exit status, or None if time has run out, and any reason of our own to end it."""
        end, has_failed = self.orders.deadline, False
        while time.time() < end:
            status = self._wait(min(_POLLING, max(end - time.time(), 0)))
            if status is not None or self.referee.has_ended_the_job:
                return 1 if status is None else status, None
            if obstacle := self._obstacle():
                return 1, obstacle
            working = [account for account in read_accounts(self.folder) if account.has_called_a_model]
            if working:
                show(max(reversed(working), key=lambda account: (account.world, -account.rank)))
            if not has_failed and any(account.stop for account in working):  # a thread or a shell may outlive that
                has_failed, end = True, time.time() + (_FOR_OTHER_RANKS if self.referee.has_ranks else _TO_SHUT_DOWN)
            if (self.folder / "log").stat().st_size > _LONGEST_LOG:
                os.truncate(self.folder / "log", 0)
        return 1 if has_failed else None, None

    def _wait(self, seconds: float) -> int | None:
        """Return the status of the first copy that has failed, or 0 once all have ended."""
        running = len(self.copies)
        for process in self.copies:
            with contextlib.suppress(subprocess.TimeoutExpired):
                if status := process.wait(seconds / len(self.copies)):
                    return status
                running -= 1
        return None if running else 0

    def _obstacle(self) -> Stop | None:
        referee = self.referee
        if not referee.has_ranks:
            return None
        if reason := limits.shortage():
            return Stop(Cause.UNDECIDED, reason)
        if referee.conflict:
            return Stop(
                Cause.UNDECIDED, f"the job's ranks cannot be started here, since {referee.conflict}. {_ALL_NODES}"
            )
        forming = referee.forming
        return self._for_missing_ranks(*forming) if forming and self._is_idle() else None

    def _for_missing_ranks(self, joined: int, size: int) -> Stop | None:
        """The command may be that of one node, or of one of a scheduler's tasks. Then it is started once for each."""
        if failed := next((account for account in read_accounts(self.folder) if account.stop), None):
            return failed.stop
        if len(self.copies) > 1 or size % joined:
            return Stop(
                Cause.UNDECIDED, f"only {joined} of the job's {size} ranks join its process group. {_ALL_NODES}"
            )
        if reason := limits.obstacle(size, started=joined):
            return Stop(Cause.UNDECIDED, reason)
        return Stop(Cause.AGAIN, wishes={"copies": nodes.variables_of_copies(joined, size, os.environ)})

    def _is_idle(self) -> bool:
        used = {}
        for process in processes.descendants() - self.spared:
            with contextlib.suppress(psutil.Error):
                used[process.pid] = sum(process.cpu_times()[:2])
        sleeper = self.folder / SLEEPER
        is_one_asleep = sleeper.exists() and sleeper.stat().st_mtime > time.time()
        if (
            is_one_asleep
            or used.keys() != self._used.keys()
            or any(used[pid] - self._used[pid] > _TO_JOIN * _IDLE for pid in used)
        ):
            self._used, self._idle_since = used, time.monotonic()
        return time.monotonic() - self._idle_since > _TO_JOIN
