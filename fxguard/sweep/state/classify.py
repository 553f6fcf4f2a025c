"""Tell a model's cursors from its counters.

Both are state integers that steps change. A cursor, such as a queue's, comes round, so the state can repeat. A counter,
such as a count of steps, never does. It mostly steers nothing, and must then be left out when states are compared.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ...core.policy import Policy
from ...record.program import Program
from ...record.state import StateInteger
from ...repair import Site
from .landmarks import Landmark, find_landmarks
from .step_record import StepRecord, StepTaker

_LEAST_STEPS = 3  # the fewest that show a steady gain
#: What one step adds to each of some state integers.
Gains = dict[StateInteger, int]


@dataclass
class StateKinds:
    """What the first few steps have shown about a model's state."""

    changing: list[StateInteger] = field(default_factory=list)  # the state integers that steps change
    counters: set[StateInteger] = field(default_factory=set)  # among them
    #: The arguments of calls that follow a counter. Each is named by a step's `form` and its place in `numbers`.
    counted_arguments: set[tuple[Hashable, int]] = field(default_factory=set)
    later_sites: set[Site] = field(default_factory=set)  # code that runs only once a counter is high
    landmarks: list[Landmark] = field(default_factory=list)  # counts at which other code runs
    knows_all_landmarks: bool = True  # the budget has not ended the search for them
    near_steps: int = 0  # so many must really be taken, since they differ in the code that they run
    is_still: bool = False  # every step is like the last, but for its counters

    @property
    def cursors(self) -> list[StateInteger]:
        return [integer for integer in self.changing if integer not in self.counters]

    def key(self, record: StepRecord) -> Hashable:
        """Return what must be equal for two steps to have the same future, unless that future holds `later_sites`."""
        numbers = enumerate(record.numbers)
        uncounted = tuple(number for at, number in numbers if (record.form, at) not in self.counted_arguments)
        return record.form, record.integers(self.cursors), hash(uncounted)


def classify_state(program: Program, size: int) -> StateKinds:
    """Take a few steps of one size on a fresh copy, and sort the state integers that they change."""
    return StepTaker.run(program, [size], lambda taker: _classify(taker, size, program.policy))


def _classify(taker: StepTaker, size: int, policy: Policy) -> StateKinds:
    records: list[StepRecord] = []
    kinds = StateKinds()
    while len(records) < _LEAST_STEPS or _may_branch_soon(kinds, taker, policy):
        records.append(taker.take(size))
        if records[-1].trace.error:
            kinds.near_steps = len(records)
            return kinds
        if len(records) <= _LEAST_STEPS:
            changed = {name for record in records for name in record.trace.changed_state}
            kinds.changing = [(name, at) for name, at in records[-1].state.integers if name in changed]
    for group in _grouped_by_name(_steady_gains(kinds.changing, records[-_LEAST_STEPS:])):
        _try_as_counters(kinds, taker, records[-_LEAST_STEPS:], group, policy)
    kinds.near_steps = len(records) if len({record.form for record in records[1:]}) > 1 else 0
    kinds.landmarks, kinds.knows_all_landmarks = find_landmarks(taker, records[-1], kinds.counters)
    has_later_code = bool(kinds.later_sites or kinds.landmarks) or not kinds.knows_all_landmarks
    kinds.is_still = not has_later_code and len({kinds.key(record) for record in records[1:]}) == 1
    return kinds


def _may_branch_soon(kinds: StateKinds, taker: StepTaker, policy: Policy) -> bool:
    """Whether to take another of the first steps. Code such as `if step % 4 == 0` shows in no one far step."""
    return bool(kinds.changing) and taker.taken < policy.classifying_steps and taker.cost < policy.classifying_cost


def _steady_gains(integers: Sequence[StateInteger], records: Sequence[StepRecord]) -> Gains:
    """Return the integers to which each of three steps has added the same, with that gain."""
    values = zip(integers, *(record.integers(integers) for record in records), strict=True)
    return {integer: c - b for integer, a, b, c in values if c - b == b - a != 0}


def _grouped_by_name(gains: Gains) -> list[Gains]:
    """Group the integers that have the same name and gain, as the counters of a model's many layers do."""
    groups: dict[Hashable, Gains] = {}
    for (name, at), gain in gains.items():
        groups.setdefault((name.rpartition(".")[2], gain), {})[name, at] = gain
    return list(groups.values())


def _try_as_counters(
    kinds: StateKinds, taker: StepTaker, records: Sequence[StepRecord], gains: Gains, policy: Policy
) -> None:
    """Set some integers far ahead, take a step, and add them to the counters if they have gone on counting there.

    That step must also be as the earlier ones were, or take another branch.
    """
    before, last = records[-2:]
    far = min(policy.horizon, farthest_jump(records, gains, policy))
    start = last.state.integers
    tried = taker.try_from(last, {integer: start[integer] + (far - 1) * gain for integer, gain in gains.items()})
    expected = {integer: start[integer] + far * gain for integer, gain in gains.items()}
    if tried.trace.error or not expected.items() <= tried.state.integers.items():
        return
    if before.form == last.form == tried.form:
        numbers = list(enumerate(zip(before.numbers, last.numbers, tried.numbers, strict=True)))
        if any(a == b != c for _, (a, b, c) in numbers):
            return
        arguments = numbers[: len(last.arguments)]  # a length that grows for ever does harm in the end
        following = [at for at, (a, b, c) in arguments if a != b and c == b + far * (b - a)]
        kinds.counted_arguments.update((last.form, at) for at in following)
    kinds.counters.update(gains)
    kinds.later_sites.update({call.site for call in tried.trace.calls} - taker.sites[last.trace.size])


def farthest_jump(records: Sequence[StepRecord], gains: Gains, policy: Policy) -> int:
    """Return how many times these gains can be added to the state at once.

    An integer must fit its dtype: an int8 at 100 that gains 2 can move 13 times. If steps grow dearer, as when a cache
    is appended to, the budget limits the jump too.
    """
    state = records[-1].state
    limits = [(state.ceiling(each) - abs(state.integers[each])) / abs(gain) for each, gain in gains.items()]
    growth = min(later.trace.cost - earlier.trace.cost for earlier, later in itertools.pairwise(records))
    if growth > 0:
        limits.append(policy.classifying_cost / growth)
    return max(int(min(limits)), 1)
