"""Skip steps, or whole epochs, in which the state only counts.

A queue of 65,536 keys comes round after hundreds of steps. Until then its cursor gains the same in each, so it is set
ahead, and a few steps from there find the first that breaks the trend.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...record.state import StateInteger
from .classify import Gains, farthest_jump
from .step_record import StepRecord, StepTaker


def fast_forward(taker: StepTaker, records: Sequence[StepRecord], integers: Sequence[StateInteger], most: int) -> int:
    """Move the state on along the trend of some evenly spaced steps, by at most `most` of the intervals between them.

    Returns the number of intervals that it has moved, which is 0 if the steps show no trend.
    """
    trend = _Trend.through(records, integers)
    if trend is None or most < 2:
        return 0
    most = min(most, farthest_jump(records, trend.gains, taker.program.policy))

    def holds(intervals: int) -> bool:
        return trend.predicts(taker.try_from(trend.last, trend.moved(trend.last.start, intervals)), intervals)

    likely = [min(intervals, most) for intervals in trend.likely_ends()]
    intervals = _last_where(holds, (*likely, 1, most), most)
    taker.go_to(trend.last, trend.moved(trend.last.state.integers, intervals))
    return intervals


class _Trend(NamedTuple):
    """Steps whose state integers and numbers gain the same in each interval."""

    last: StepRecord
    gains: Gains
    number_gains: tuple[int, ...]  # of each of a step's `numbers`

    @staticmethod
    def through(records: Sequence[StepRecord], integers: Sequence[StateInteger]) -> _Trend | None:
        """Return the trend of these steps, or None if they make other calls, gain unevenly or gain nothing."""
        if len({record.form for record in records}) > 1:
            return None
        values = [(*record.integers(integers), *record.numbers) for record in records]
        slope, *others = {_differences(*pair) for pair in itertools.pairwise(values)}
        gains = {integer: gain for integer, gain in zip(integers, slope, strict=False) if gain}
        return _Trend(records[-1], gains, slope[len(integers) :]) if gains and not others else None

    def moved(self, values: Mapping[StateInteger, int], intervals: int) -> dict[StateInteger, int]:
        """Return what the integers that gain come to from these values, after so many intervals."""
        return {integer: values.get(integer, 0) + intervals * gain for integer, gain in self.gains.items()}

    def predicts(self, record: StepRecord, intervals: int) -> bool:
        """Whether a step so many intervals after the last is just as the trend says."""
        numbers = tuple(n + intervals * gain for n, gain in zip(self.last.numbers, self.number_gains, strict=True))
        if record.trace.error or record.form != self.last.form or record.numbers != numbers:
            return False
        return self.moved(self.last.state.integers, intervals).items() <= record.state.integers.items()

    def likely_ends(self) -> Iterator[int]:
        """Yield the numbers of intervals after which an integer reaches the length of the longest tensor."""
        for integer, gain in list(self.gains.items())[:2]:
            intervals = (self.last.state.longest_axis - 1 - self.last.state.integers.get(integer, 0)) // gain
            yield from (intervals, intervals + 1)


def _differences(before: Sequence[int], after: Sequence[int]) -> tuple[int, ...]:
    return tuple(new - old for old, new in zip(before, after, strict=True))


def _last_where(holds: Callable[[int], bool], guesses: Sequence[int], most: int) -> int:
    """Return the largest number up to `most` for which a condition holds, given that it holds for all below that."""
    low, high, waiting = 0, most + 1, list(guesses)
    while high - low > 1:
        middle = math.isqrt(low * high) if high > 4 * low > 0 else (low + high) // 2
        number = waiting.pop(0) if waiting else middle
        if low < number < high:
            low, high = (number, high) if holds(number) else (low, number)
    return low
