"""The one use of measured time: to stop at `time_limit`. Whatever it stops must leave sizes undecided."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_OVERRUN = 1.5  # a run cannot be interrupted, so one that would take this many times what is left is not started


class Clock:
    def __init__(self, seconds: float) -> None:
        self.left = seconds
        self._seconds = self._cost = 0.0

    def allows(self, cost: float) -> bool:
        expected = cost * self._seconds / self._cost if self._cost else 0.0
        return self.left > 0 and expected <= _OVERRUN * self.left

    @contextlib.contextmanager
    def running(self, cost: float) -> Iterator[None]:
        """Count the time of work that is expected to cost this much."""
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
        self.left -= seconds
        if cost:
            self._seconds += seconds
            self._cost += cost
