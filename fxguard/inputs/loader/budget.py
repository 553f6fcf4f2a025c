"""Tell when reading a loader has to stop, and why."""

from __future__ import annotations

from ...core.clock import Clock
from ...core.policy import Policy

_ALWAYS_READ = 64  # samples, however late it is


class ReadingBudget:
    """Counts bytes, so that a busy machine reads as much as an idle one. If the clock ends it first, that is noted."""

    def __init__(self, policy: Policy, clock: Clock) -> None:
        self.policy, self.clock = policy, clock
        self.samples, self.bytes = 0, 0

    def spend(self, size: int, is_a_row: bool = False) -> None:
        """Count one sample of so many bytes. A small one counts as more, for the time that it takes all the same."""
        self.samples += 1
        self.bytes += max(size, self.policy.least_row_bytes if is_a_row else self.policy.least_sample_bytes)

    @property
    def is_spent(self) -> bool:
        return self.bytes >= self.policy.read_bytes

    @property
    def is_late(self) -> bool:
        return self.samples >= _ALWAYS_READ and self.clock.left <= 0

    @property
    def has_ended(self) -> bool:
        return self.is_spent or self.is_late
