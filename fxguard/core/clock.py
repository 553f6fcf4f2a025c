"""The one use of measured time: to stop at `time_limit`. Whatever it stops must leave sizes undecided."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_OVERRUN = 1.5  # work that would take this many times what is left is not started


class OutOfTime(BaseException):
    """`time_limit` has passed. Not an Exception, so that the model's own handlers let it pass."""


class Clock:
    """Runs from its making. One call of fxguard has one clock."""

    def __init__(self, seconds: float) -> None:
        self.limit = self.left = seconds
        self._seconds = self._cost = 0.0

    @property
    def left(self) -> float:
        return self._end - time.perf_counter()

    @left.setter
    def left(self, seconds: float) -> None:
        self._end = time.perf_counter() + seconds

    def allows(self, cost: float) -> bool:
        expected = cost * self._seconds / self._cost if self._cost else 0.0
        return self.left > 0 and expected <= _OVERRUN * self.left

    def require(self, cost: float = 0.0) -> None:
        if not self.allows(cost):
            raise OutOfTime

    @contextlib.contextmanager
    def running(self, cost: float) -> Iterator[None]:
        """Learn from work that is expected to cost this much how long other work will take."""
        start = time.perf_counter()
        yield
        if cost:
            self._seconds += time.perf_counter() - start
            self._cost += cost

    @contextlib.contextmanager
    def keeping_back(self, share: float) -> Iterator[None]:
        """Save a share of the limit for the work that follows."""
        self._end -= share * self.limit
        try:
            yield
        finally:
            self._end += share * self.limit
