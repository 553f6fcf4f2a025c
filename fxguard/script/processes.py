"""Start the script's process under the kernel's guard, and end it with all that it has started."""

from __future__ import annotations

import contextlib
import glob
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import IO

import psutil

from ..confine import landlock, lineage
from ..confine.scratch import SHARED_MEMORY
from .orders import Orders

_CLEANERS = ("resource_tracker", "torch_shm_manager")  # they remove shared memory once the others have gone
_GRACE = 3  # seconds


def start(
    command: Sequence[str], environment: Mapping[str, str], log: IO[bytes], orders: Orders
) -> subprocess.Popen[bytes]:
    """It gets a session of its own, and so no terminal to read from. Ctrl-C reaches only fxguard."""
    with contextlib.ExitStack() as stack:
        rules = stack.enter_context(ruleset(orders)) if orders.is_guarded else None
        lineage.adopt_orphans()
        return subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=lambda: bind(rules),
        )


def ruleset(orders: Orders) -> contextlib.AbstractContextManager[int]:
    ports = orders.ports.all() if orders.ports else None
    return landlock.ruleset([orders.folder, *orders.kept_caches], ports=ports, keeps_signals_in=True)


def bind(rules: int | None) -> None:
    """Run in the new process, before the command."""
    lineage.die_with_parent()
    if rules is not None and not landlock.restrict(rules):
        raise OSError("the kernel has refused its guard")


def descendants() -> set[psutil.Process]:
    return set(psutil.Process().children(recursive=True))


def end_all(sessions: Sequence[int], spared: set[psutil.Process]) -> None:
    """End each process that has appeared below this one, apart from the `spared`, and wait until they have gone."""
    ended: set[int] = set()
    while left := descendants() - spared:
        workers = [process for process in left if not _is_a_cleaner(process)]
        if not workers:
            _, workers = psutil.wait_procs(left, _GRACE)
        for process in workers:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if len(psutil.wait_procs(workers, _GRACE)[0]) == 0 and ended >= {process.pid for process in workers}:
            break  # one that waits in the kernel, as for a lost network disk, cannot be ended
        ended.update(process.pid for process in workers)
    for session in sessions:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # where no orphan is adopted, its group is left
            os.killpg(session, signal.SIGKILL)
    for file in (file for pid in {*sessions, *ended} for file in glob.glob(f"{SHARED_MEMORY}/torch_{pid}_*")):
        with contextlib.suppress(OSError):
            os.unlink(file)


def _is_a_cleaner(process: psutil.Process) -> bool:
    try:
        return any(name in word for word in process.cmdline() for name in _CLEANERS)
    except psutil.Error:
        return False
