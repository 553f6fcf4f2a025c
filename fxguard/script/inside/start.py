"""Set a dry run up in a process that is about to run the script's first line."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import pickle
import random
import re
import shlex
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from ...confine import audit_events, network
from ...confine.after_import import when_imported
from ...confine.whole_process import TEMPORARY, confine_process
from ..orders import VARIABLE
from . import edited, stack
from .ending import Ending
from .process import ScriptProcess

CRASH_FILE = "crash"
SEED = 0
_LONG_SLEEP = 1  # seconds
_STARTING_A_PROGRAM = ("os.system", "subprocess.Popen")


def begin() -> None:
    process = ScriptProcess(pickle.loads(Path(os.environ[VARIABLE]).read_bytes()))
    orders = process.orders
    faulthandler.enable(os.open(Path(orders.folder, CRASH_FILE), os.O_WRONLY | os.O_CREAT | os.O_APPEND), False)
    _keep_both_temporary_folders(process)
    confine_process(orders.folder, orders.kept_caches, orders.is_guarded)
    if orders.edited:
        edited.stand_in(process)
    _note_what_is_withheld(process)
    _take_over_sleep(process)
    ending = Ending(process)
    ending.listen()
    process.functions.start()
    process.start_reporting()

    # A script that sets no seed gets the same shuffles in each attempt, so that a failure can be met again.
    random.seed(SEED)
    when_imported({"numpy.random": lambda: sys.modules["numpy.random"].seed(SEED), "torch": lambda: _attach(ending)})


def _attach(ending: Ending) -> None:
    """torch is imported by the script, which may first set the variables that it reads."""
    from .session import Session

    sys.modules["torch"].manual_seed(SEED)
    ending.witness = Session.start(ending.process)


def _take_over_sleep(process: ScriptProcess) -> None:
    """Already now, since a script may import the name before it imports torch."""
    original = time.sleep

    @functools.wraps(original)
    def sleep(seconds: float, /) -> None:
        seconds = process.shortened_sleep(seconds, sys._getframe(1))
        if seconds >= _LONG_SLEEP and stack.is_users(sys._getframe(1)):
            process.note_sleep(seconds)
        original(seconds)

    time.sleep = sleep  # type: ignore[assignment]


def _keep_both_temporary_folders(process: ScriptProcess) -> None:
    """The script reads the user's TMPDIR, where a cluster's jobs keep their data. Compiled code is given ours."""
    if process.orders.users_temporary_folder:
        os.environ["TMPDIR"] = process.orders.users_temporary_folder
    os.putenv("TMPDIR", os.path.join(process.orders.folder, TEMPORARY))


def _note_what_is_withheld(process: ScriptProcess) -> None:
    def refused(address: str) -> None:
        process.account.note(f"A connection to {address} was refused, and --allow-network would allow it.")
        if not _is_a_librarys_import():  # some look for a newer version of themselves, and do well without
            process.withheld = f"needs a connection to {address}: pass --allow-network to allow that"

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if line := stack.users_direct_line(sys._getframe()):
            process.program = f"starts a program at {line}, which can neither write nor read what the script wrote"
            _make_its_folders(args[0] if event == "os.system" else args[1])

    if process.orders.ports is not None:
        network.refuse_connections(process.orders.ports, refused)
    audit_events.listen(_STARTING_A_PROGRAM, hear)


def _make_its_folders(command: Any) -> None:
    """Many scripts make the folder for their checkpoints with a shell's `mkdir`, which the kernel will refuse."""
    words = [os.fsdecode(word) for word in (command if isinstance(command, (list, tuple)) else [command])]
    line = words[-1] if len(words) == 1 or words[1:-1] == ["-c"] else shlex.join(words)
    if re.fullmatch(r"\s*mkdir\s[^;&|<>$`*{~]*", line):
        with contextlib.suppress(OSError, ValueError):
            for folder in (word for word in shlex.split(line)[1:] if not word.startswith("-")):
                os.makedirs(folder, exist_ok=True)


def _is_a_librarys_import() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    nearest = next((frame for frame in frames if stack.is_users(frame) or frame.f_code.co_name == "<module>"), None)
    return nearest is None or not stack.is_users(nearest)
