"""The part of a dry run that is in each of the script's processes from its start, with or without torch."""

from __future__ import annotations

import _thread
import contextlib
import hashlib
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NoReturn

from ... import confine
from ..account import Account, Stop
from ..orders import Orders
from . import stack
from .reached import FunctionLog

ACCOUNTS = "accounts"  # the folder
SLEEPER = "sleeper"  # a file whose time is that at which the latest long sleep of the user's ends
_BEAT = 0.5  # seconds
_sleep = time.sleep  # the real one
#: Set in a process that is part of a dry run.
current: ScriptProcess | None = None


class ScriptProcess:
    """Holds the orders and the account, and keeps the command informed."""

    def __init__(self, orders: Orders) -> None:
        global current
        current, self.orders = self, orders
        self.account = Account(os.getpid(), time.time())
        self.functions = FunctionLog(orders.folder)
        self.refresh: Callable[[], None] = lambda: None  # brings the account up to date
        self.shortened_sleep: Callable[[float, FrameType], float] = lambda seconds, caller: seconds
        self.leave_ranks: Callable[[bool], None] = lambda has_failed: None
        # What has happened since a model was last called. Each completes "The script ...".
        self.withheld = ""  # it asked for something in vain
        self.program = ""  # it started another program, which may have failed without a word
        self._writing = threading.Lock()

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy of the process, such as a loader's worker, which keeps no account."""
        return os.getpid() != self.account.pid

    def adopt(self) -> None:
        """Have a forked copy keep an account of its own from now on, since it turns out to be a rank."""
        self.account.pid, self.account.started = os.getpid(), time.time()
        self._writing = threading.Lock()
        self.start_reporting()

    def start_reporting(self) -> None:
        """By a bare thread, which the script does not see among its own, and which no exit waits for."""
        _thread.start_new_thread(self._beat, (threading.get_ident(),))

    def _beat(self, scripts_thread: int) -> None:
        while True:
            _sleep(_BEAT)
            with contextlib.suppress(RuntimeError, OSError):  # the account was changing, or the run is over
                self.account.line = stack.users_line(sys._current_frames().get(scripts_thread)) or self.account.line
                self.report()

    def report(self) -> None:
        if self.is_forked:
            return
        with self._writing, confine.suspended():
            self.refresh()
            file = Path(self.orders.folder, ACCOUNTS, f"{self.account.started:.6f}-{self.account.pid}.account")
            partial = file.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(self.account))
            partial.replace(file)

    def note_sleep(self, seconds: float) -> None:
        """So that the command does not take a rank that waits for its turn to start for one that will never come."""
        file, end = Path(self.orders.folder, SLEEPER), time.time() + seconds
        with confine.suspended():
            file.touch()
            os.utime(file, (end, end))

    def claim(self, key: object) -> bool:
        """Return whether this is the first of the attempt's processes to claim the key."""
        name = hashlib.sha256(repr(key).encode()).hexdigest()
        try:
            os.mkdir(Path(self.orders.folder, f"claim-{name}"))
        except FileExistsError:
            return False
        return True

    def halt(self, stop: Stop) -> NoReturn:
        """End the process at once, where no handler of the script's can go on with it."""
        self.account.stop = stop
        self.report()
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError, AttributeError):  # it may be closed, or the script's own
                stream.flush()
        self.leave_ranks(True)
        os._exit(1)
