"""Have Linux tie a process to its parent and to its descendants. On other systems these do nothing."""

from __future__ import annotations

import ctypes
import signal
import sys

_SIGNAL_AT_PARENTS_DEATH, _ADOPT_ORPHANS = 1, 36


def die_with_parent() -> None:
    _prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)


def adopt_orphans(adopts: bool = True) -> None:
    """Keep a process that detaches itself among this one's descendants. The setting outlasts an `exec`."""
    _prctl(_ADOPT_ORPHANS, adopts)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))
