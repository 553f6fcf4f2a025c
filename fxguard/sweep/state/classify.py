"""Tell a model's cursors, which come round, from its counters, which never do and mostly steer nothing."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ...core.policy import Policy
from ...record.program import Program
from ...record.state import Gauge
from ...repair import Site
from .step_record import Stride, Strider

_LEAST_STEPS = 3  # the fewest that show a straight line


@dataclass
class Survey:
    gauges: list[Gauge] = field(default_factory=list)  # those that steps change
    counters: set[Gauge] = field(default_factory=set)  # among them
    counted: set[tuple[Hashable, int]] = field(default_factory=set)  # numbers that follow one: a form, and a position
    later_sites: set[Site] = field(default_factory=set)  # code that runs only once a counter is high
    near_steps: int = 0  # so many must really be taken, since they differ in the code that they run
    is_still: bool = False  # every step is like the last, but for its counters

    @property
    def cursors(self) -> list[Gauge]:
        return [gauge for gauge in self.gauges if gauge not in self.counters]

    def key(self, stride: Stride) -> Hashable:
        """Two steps with the same key have the same future, unless it holds `later_sites`."""
        cursors = stride.gauges(self.cursors)
        numbers = tuple(number for at, number in enumerate(stride.numbers) if (stride.form, at) not in self.counted)
        return stride.form, cursors, hash(numbers)


def survey(program: Program, size: int) -> Survey:
    return Strider.run(program, [size], lambda strider: _survey(strider, size, program.policy))


def _survey(strider: Strider, size: int, policy: Policy) -> Survey:
    strides: list[Stride] = []
    result = Survey()
    while len(strides) < _LEAST_STEPS or _may_branch_soon(result, strider, policy):
        strides.append(strider.take(size))
        if strides[-1].trace.error:
            result.near_steps = len(strides)
            return result
        if len(strides) <= _LEAST_STEPS:
            changed = {name for stride in strides for name in stride.trace.changed_state}
            result.gauges = [gauge for gauge in strides[-1].state.gauges if gauge[0] in changed]
    for group in _alike(_steadily_moving(result.gauges, strides[-_LEAST_STEPS:])):
        _try_as_counters(result, strider, strides[-_LEAST_STEPS:], group, policy)
    result.near_steps = len(strides) if len({stride.form for stride in strides[1:]}) > 1 else 0
    result.is_still = not result.later_sites and len({result.key(stride) for stride in strides[1:]}) == 1
    return result


def _may_branch_soon(result: Survey, strider: Strider, policy: Policy) -> bool:
    """Code such as `if step % 4 == 0` shows in no far step, so a cheap model takes more near ones."""
    return bool(result.gauges) and strider.taken < policy.survey_steps and strider.cost < policy.survey_cost


def _steadily_moving(gauges: Sequence[Gauge], strides: Sequence[Stride]) -> dict[Gauge, int]:
    """Each with what a step adds to it."""
    lines = zip(gauges, *(stride.gauges(gauges) for stride in strides), strict=True)
    return {gauge: c - b for gauge, a, b, c in lines if c - b == b - a != 0}


def _alike(moving: dict[Gauge, int]) -> list[dict[Gauge, int]]:
    """Each layer may have a counter of the same name."""
    groups: dict[Hashable, dict[Gauge, int]] = {}
    for (name, at), gain in moving.items():
        groups.setdefault((name.rpartition(".")[2], gain), {})[name, at] = gain
    return list(groups.values())


def _try_as_counters(
    result: Survey, strider: Strider, strides: Sequence[Stride], gains: dict[Gauge, int], policy: Policy
) -> None:
    """Set them far ahead. A counter goes on counting there, and the step is as it was, or takes another branch."""
    before, last = strides[-2:]
    far = min(policy.horizon, farthest(strides, gains, policy))
    start = last.state.gauges
    tried = strider.try_from(last, {gauge: start[gauge] + (far - 1) * gain for gauge, gain in gains.items()})
    if tried.trace.error or any(tried.state.gauges.get(g) != start[g] + far * gain for g, gain in gains.items()):
        return
    if before.form == last.form == tried.form:
        numbers = list(enumerate(zip(before.numbers, last.numbers, tried.numbers, strict=True)))
        if any(a == b != c for _, (a, b, c) in numbers):
            return
        arguments = numbers[: len(last.arguments)]  # a length that grows for ever does harm in the end
        result.counted.update((last.form, at) for at, (a, b, c) in arguments if a != b and c == b + far * (b - a))
    result.counters.update(gains)
    result.later_sites.update({call.site for call in tried.trace.calls} - strider.sites[last.trace.size])


def farthest(strides: Sequence[Stride], gains: dict[Gauge, int], policy: Policy) -> int:
    """How many spaces past these steps the gauges may be set: their types must hold it, and a step stay small."""
    state = strides[-1].state
    limits = [(state.ceiling(gauge) - abs(state.gauges[gauge])) / abs(gain) for gauge, gain in gains.items()]
    growth = min(later.trace.cost - earlier.trace.cost for earlier, later in itertools.pairwise(strides))
    if growth > 0:
        limits.append(policy.survey_cost / growth)
    return max(int(min(limits)), 1)
