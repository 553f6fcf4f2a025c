"""Run the script once in scratch space of its own, and gather what its processes have to tell."""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from ..confine import scratch
from ..confine.whole_process import TEMPORARY
from ..core.code import is_users_file
from ..core.location import Location
from . import processes
from .account import Account, Cause, Stop
from .following import Following, read_accounts
from .inside import reached
from .inside.process import ACCOUNTS
from .inside.start import CRASH_FILE
from .orders import VARIABLE, Orders
from .ranks import hangs, nodes
from .ranks.referee import Referee
from .real.start import with_startup

_UNLESS_SET = {
    "PYTHONHASHSEED": "0",  # so that each attempt goes the same way
    "CUDA_LAUNCH_BLOCKING": "1",  # or a kernel's error is raised at some later line
    "OMP_WAIT_POLICY": "PASSIVE",  # threads that spin between the small calls of a replayed step stall a busy machine
}
_SETTINGS = {
    "PYTHONDONTWRITEBYTECODE": "1",
    "PYTHONUNBUFFERED": "1",  # the log must be whole when the process is ended
    "HYDRA_FULL_ERROR": "1",  # or Hydra prints an error in place of raising it
    "MPLBACKEND": "agg",
    # Trackers, also for child processes that are not Python's.
    "WANDB_MODE": "disabled",
    "COMET_AUTO_LOG_DISABLE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "offline",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


@dataclass(frozen=True)
class Attempt:
    accounts: list[Account]  # in the order in which their processes started
    status: int | None  # None if time ran out
    log: str
    seconds: float
    never_ran: list[tuple[Location, str]]  # the user's functions, each with its name
    crashed_at: Location | None  # the user's line at which a signal has killed the interpreter
    obstacle: Stop | None = None  # for which the command itself has ended the attempt
    remote_program: str = ""  # that it has asked for in vain
    lost_rank: int | None = None  # the first that has ended without a word

    @property
    def ranks(self) -> list[Account]:
        """The accounts of the last world's ranks, in their order."""
        return _last_world(self.accounts)

    @property
    def working(self) -> list[Account]:
        """The accounts of the processes that have called a model."""
        return [account for account in self.accounts if account.has_called_a_model]

    @property
    def last_job(self) -> list[Account]:
        """The accounts of the last world's ranks, or else of the last process that has called a model."""
        return self.ranks or self.working[-1:]

    @property
    def latest(self) -> Account | None:
        """The account that best tells where the command has got to."""
        lost = [account for account in self.ranks if account.rank == self.lost_rank]
        return next(iter(lost or self.ranks), None) or next(reversed(self.working or self.accounts), None)

    @property
    def failed(self) -> Account | None:
        """The account whose stop counts. The failure of a helper does not, if the command has got over it."""
        candidates = (
            sorted(self.ranks, key=_precedence)
            + self.working
            + (self.accounts[::-1] if self.status or not self.working else [])
        )
        return next((account for account in candidates if account.stop), None)

    @cached_property
    def stop(self) -> Stop | None:
        if self.lost_rank is not None and not self.obstacle and not any(each.stop for each in self.ranks):
            return None  # the other ranks only wait for that one, and its launcher knows no more than that it has gone
        account = self.failed
        own = replace(account.stop, rank=account.rank) if account and account.stop else None
        return self.obstacle or hangs.stop_for(self.ranks) or own


def _last_world(accounts: list[Account]) -> list[Account]:
    last = max((account.world for account in accounts), default=0)
    return sorted((account for account in accounts if last and account.world == last), key=lambda each: each.rank)


def _precedence(account: Account) -> tuple[bool, int]:
    """Of several ranks that have stopped, one with an error of its own counts, and of those the earliest."""
    return account.stop is None or account.stop.cause is Cause.UNDECIDED, account.step


def make(command: Sequence[str], orders: Orders, show: Callable[[Account], None]) -> Attempt:
    """`show` is given the account of the process that is at work, a few times each second."""
    started, spared = time.monotonic(), processes.descendants()
    interrupts = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(signal.pthread_sigmask, signal.SIG_SETMASK, signal.pthread_sigmask(signal.SIG_BLOCK, []))
        name = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="fxguard-", ignore_cleanup_errors=True))
        folder = Path(name).resolve()
        orders = replace(orders, folder=str(folder), users_temporary_folder=os.environ.get("TMPDIR", ""))
        for part in (ACCOUNTS, TEMPORARY):
            (folder / part).mkdir()
        (folder / "orders").write_bytes(pickle.dumps(orders))
        log = cleanup.enter_context((folder / "log").open("a+b"))
        referee, started_copies = Referee(), []
        cleanup.enter_context(referee.listening(str(folder)))
        environment = _environment(folder)
        try:
            for variables in orders.copies:
                started_copies.append(processes.start(command, {**environment, **variables}, log, orders))
            status, obstacle = Following(started_copies, folder, orders, referee, spared).to_the_end(show)
            lost = next(iter(referee.lost), None) if status else None
            # Now, since a process that is being ended may take that for a failure.
            accounts, text = read_accounts(folder), (folder / "log").read_text("utf-8", "replace")
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, interrupts)  # until all is gone
            for process in started_copies:
                process.kill()
                process.wait()
            processes.end_all([process.pid for process in started_copies], spared)
        seconds = time.monotonic() - started
        own = {process.pid for process in started_copies}
        for account in accounts:
            if account.pid in own and status == 0 and account.stop and account.stop.is_an_exit:
                account.stop = None
        remote = nodes.remote_program_asked_for(folder)
        return Attempt(accounts, status, text, seconds, _never_ran(folder), _crash_line(folder), obstacle, remote, lost)


def _environment(folder: Path) -> dict[str, str]:
    """The caches of compilers move to scratch space. Those of downloads are read where they are."""
    compilers = {name: str(folder / name.lower()) for name in scratch.caches() if name not in scratch.DOWNLOADS}
    programs = os.pathsep.join([str(nodes.shadow_remote_programs(folder)), os.environ.get("PATH", os.defpath)])
    paths = {"PYTHONPATH": with_startup(os.environ.get("PYTHONPATH")), "PATH": programs}
    unless_set = {**_UNLESS_SET, "TMPDIR": str(folder / TEMPORARY)}
    return {**unless_set, **os.environ, **_SETTINGS, **compilers, **paths, VARIABLE: str(folder / "orders")}


def _never_ran(folder: Path) -> list[tuple[Location, str]]:
    file = folder / reached.FILE
    entries = [json.loads(line) for line in file.read_text("utf-8").splitlines()] if file.exists() else []
    ran = {(path, line) for kind, path, line, _ in entries if kind == reached.RAN}
    defined = {(path, line): name for kind, path, line, name in entries if kind == reached.DEFINED}
    return [(Location(*place), name) for place, name in defined.items() if place not in ran]


def _crash_line(folder: Path) -> Location | None:
    file = folder / CRASH_FILE
    places = re.findall(r'File "(.+)", line (\d+)', file.read_text("utf-8", "replace") if file.exists() else "")
    return next((Location(path, int(line)) for path, line in places if is_users_file(path)), None)
