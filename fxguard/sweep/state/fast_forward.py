"""Leap over steps, or whole epochs, in which the state only counts.

A queue of 65,536 keys comes round after hundreds of steps. Its cursor moves in a straight line until then, so it is
set ahead, and a few steps from there find the first that leaves the line.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ...record.state import Gauge
from .classify import farthest
from .step_record import Stride, Strider


def leap(strider: Strider, strides: Sequence[Stride], gauges: Sequence[Gauge], most: int) -> int:
    """Go on along the line through these evenly spaced steps, by at most so many spaces. Gives how many that was."""
    line = _Line.through(strides, gauges)
    if line is None or most < 2:
        return 0
    most = min(most, farthest(strides, line.gains, strider.program.policy))

    def holds(spaces: int) -> bool:
        return line.predicts(strider.try_from(line.last, line.moved(line.last.start, spaces)), spaces)

    likely = [min(spaces, most) for spaces in line.likely_ends()]
    spaces = _last_where(holds, (*likely, 1, most), most)
    strider.go_to(line.last, line.moved(line.last.state.gauges, spaces))
    return spaces


class _Line(NamedTuple):
    last: Stride
    gains: dict[Gauge, int]  # what each gauge that moves gains in one space
    number_gains: tuple[int, ...]

    @staticmethod
    def through(strides: Sequence[Stride], gauges: Sequence[Gauge]) -> _Line | None:
        if len({stride.form for stride in strides}) > 1:
            return None
        points = [(*stride.gauges(gauges), *stride.numbers) for stride in strides]
        slope, *others = {_differences(*pair) for pair in itertools.pairwise(points)}
        gains = {gauge: gain for gauge, gain in zip(gauges, slope, strict=False) if gain}
        return _Line(strides[-1], gains, slope[len(gauges) :]) if gains and not others else None

    def moved(self, gauges: Mapping[Gauge, int], spaces: int) -> dict[Gauge, int]:
        return {gauge: gauges.get(gauge, 0) + spaces * gain for gauge, gain in self.gains.items()}

    def predicts(self, stride: Stride, spaces: int) -> bool:
        numbers = tuple(n + spaces * gain for n, gain in zip(self.last.numbers, self.number_gains, strict=True))
        if stride.trace.error or stride.form != self.last.form or stride.numbers != numbers:
            return False
        return self.moved(self.last.state.gauges, spaces).items() <= stride.state.gauges.items()

    def likely_ends(self) -> Iterator[int]:
        """Where a gauge reaches the length of the longest tensor."""
        for gauge, gain in list(self.gains.items())[:2]:
            spaces = (self.last.state.longest_axis - 1 - self.last.state.gauges.get(gauge, 0)) // gain
            yield from (spaces, spaces + 1)


def _differences(before: Sequence[int], after: Sequence[int]) -> tuple[int, ...]:
    return tuple(new - old for old, new in zip(before, after, strict=True))


def _last_where(holds: Callable[[int], bool], guesses: Sequence[int], most: int) -> int:
    """The largest number up to `most` for which a condition holds, given that it holds for all below that."""
    low, high, waiting = 0, most + 1, list(guesses)
    while high - low > 1:
        middle = math.isqrt(low * high) if high > 4 * low > 0 else (low + high) // 2
        number = waiting.pop(0) if waiting else middle
        if low < number < high:
            low, high = (number, high) if holds(number) else (low, number)
    return low
