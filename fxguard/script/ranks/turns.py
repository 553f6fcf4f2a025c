"""Let only as many ranks compute a step at once as there are cores. More would be no faster, and each needs memory."""

from __future__ import annotations

import fcntl
import os
import threading
import time

import torch

from ... import confine
from ..inside.timeline import Timeline
from ..orders import SECOND

_HEAVY = SECOND / 10  # of work
_POLLING = 0.02  # seconds
_PATIENCE = 120  # seconds; the rank whose turn it is may be waiting for this one, in a way that the referee cannot see


class Turns:
    """A turn lasts from a computed call of a model to the end of its step, or until the rank waits for others."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._locks: list[int] = []  # a file for each core
        self._held: int | None = None
        timeline.at_end_of_computed_step.append(lambda step: self.give_back())

    def take(self, work: float | None) -> None:
        """`work` is that of the call, if it is known."""
        is_light = work is not None and work < _HEAVY
        if self._held is not None or is_light or not torch.is_grad_enabled() or self.timeline.account.ranks <= _cores():
            return
        end = time.monotonic() + _PATIENCE
        while self._held is None and time.monotonic() < end:
            self._held = next(filter(_is_won, self._files()), None)
            if self._held is None:
                threading.Event().wait(_POLLING)

    def give_back(self) -> None:
        if self._held is not None:
            fcntl.flock(self._held, fcntl.LOCK_UN)
            self._held = None

    def _files(self) -> list[int]:
        if not self._locks:
            paths = [os.path.join(self.timeline.orders.folder, f"turn-{core}") for core in range(_cores())]
            with confine.suspended():
                self._locks = [os.open(path, os.O_WRONLY | os.O_CREAT) for path in paths]
        return self._locks


def _is_won(lock: int) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
