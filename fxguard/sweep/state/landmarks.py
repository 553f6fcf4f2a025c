"""Find code that runs only at some counts, such as every 50th step, and run it with each size that can meet it.

The counts are taken from the source: the numbers that a step's functions divide by, or compare with.
"""

from __future__ import annotations

import ast
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...batches import Runs
from ...contract import syntax
from ...contract.records import Trace
from ...record.state import StateInteger
from .step_record import StepRecord, StepTaker

_OFFSETS = (0, -1, 1)  # the code may count before or after its test


class Landmark(NamedTuple):
    """Other code runs when a counter stands at `first`, and may do so again each time that it has gained `period`."""

    counter: StateInteger
    first: int
    period: int


class Landmarks(NamedTuple):
    found: list[Landmark]
    is_complete: bool  # every number in the source has been tried


def find_landmarks(taker: StepTaker, last: StepRecord, counters: Collection[StateInteger]) -> Landmarks:
    """Set the counters to each number in the source, and keep those at which the step makes other calls."""
    policy, usual = taker.program.policy, {call.site for call in last.trace.calls}
    numbers = _numbers_in_tests(last, counters, policy.horizon) if counters else []
    found, steps = list[Landmark](), 0

    def runs_other_code(group: list[StateInteger], value: int) -> bool:
        nonlocal steps
        if value > last.state.ceiling(group[0]):
            return False
        steps += 1
        tried = taker.try_from(last, dict.fromkeys(group, value)).trace
        return bool(tried.error or {call.site for call in tried.calls} - usual)

    for group, number, offset in itertools.product(_alike(last, counters), numbers, _OFFSETS):
        if steps >= policy.least_simulated_steps and taker.cost > policy.simulation_cost:
            return Landmarks(found, is_complete=False)
        # For `step > warm_up and step % 50 == 0`. Any of the larger numbers may be the warm-up.
        later = sorted({(other // number + 1) * number + offset for other in numbers if other >= number})
        if runs_other_code(group, number + offset):
            found.append(Landmark(group[0], number + offset, number))
        elif runs_other_code(group, later[-1]):
            first = next((value for value in later[:-1] if runs_other_code(group, value)), later[-1])
            found.append(Landmark(group[0], first, number))
    return Landmarks(found, is_complete=True)


def _alike(record: StepRecord, counters: Collection[StateInteger]) -> list[list[StateInteger]]:
    """Group the counters that stand at one value and gain the same."""
    groups: dict[tuple[int, int], list[StateInteger]] = {}
    for counter in sorted(counters):
        groups.setdefault((record.start.get(counter, 0), record.state.integers[counter]), []).append(counter)
    return list(groups.values())


def _numbers_in_tests(record: StepRecord, counters: Collection[StateInteger], most: int) -> list[int]:
    """Return the divisors in the step's functions, and then the other numbers that they compare with."""
    settings: dict[str, list[int]] = {}
    for (name, at), value in record.state.integers.items():
        if (name, at) not in counters and not at:
            settings.setdefault(name.rpartition(".")[2].rpartition("[")[2].strip("']"), []).append(value)
    nodes = [node for function in _functions_of(record.trace) for node in ast.walk(function)]
    divisors = [node.right for node in nodes if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)]
    compared = [part for node in nodes if isinstance(node, ast.Compare) for part in (node.left, *node.comparators)]
    numbers = (number for node in (*divisors, *compared) for number in _values_of(node, settings))
    return list(dict.fromkeys(number for number in numbers if 1 < number <= most))


def _functions_of(trace: Trace) -> list[syntax.Function]:
    """Return the functions that have made the step's calls, and those of their files that they call by name."""
    found: dict[syntax.Function, None] = {}
    for location in dict.fromkeys(call.location for call in trace.calls):
        file = syntax.read(location.file)
        scope = file.scope_around(location.line) if file else None
        if file and isinstance(scope, syntax.Function) and scope not in found:
            found.update(dict.fromkeys([scope, *file.called_from(scope)]))
    return list(found)


def _values_of(node: ast.expr, settings: Mapping[str, list[int]]) -> list[int]:
    """Return what a literal, a variable, an attribute or an entry of a mapping may stand for."""
    if isinstance(node, ast.Constant):
        return [node.value] if type(node.value) is int else []
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant):
        return settings.get(str(node.slice.value), [])
    return settings.get(node.id if isinstance(node, ast.Name) else getattr(node, "attr", ""), [])


def first_failure(
    taker: StepTaker, landmarks: Sequence[Landmark], counters: Collection[StateInteger], runs: Runs, most_steps: int
) -> tuple[int, Trace] | None:
    """Take the first step of each size that meets each landmark. Returns the position and trace of one that fails."""
    counts = [count for _, count in runs]
    sizes = np.resize(np.repeat([size for size, _ in runs], counts), most_steps)
    records = {size: taker.take(size) for size in dict(runs)}
    last = records[runs[0][0]]
    start = last.start

    def gain_of(counter: StateInteger, size: int) -> int:
        return records[size].state.integers.get(counter, 0) - records[size].start.get(counter, 0)

    def values_of(counter: StateInteger) -> np.ndarray:
        """Return what the counter stands at before each of the job's steps."""
        gains = np.resize(np.repeat([gain_of(counter, size) for size, _ in runs], counts), most_steps)
        return start.get(counter, 0) + gains.cumsum() - gains

    meetings = (_meetings(each, values_of(each.counter), sizes, records) for each in landmarks)
    positions = sorted(set(itertools.chain(*meetings)))
    values = {counter: values_of(counter)[positions].tolist() for counter in counters}
    for number, position in enumerate(positions):
        taker.go_to(last, {counter: values[counter][number] for counter in counters})
        last = taker.take(int(sizes[position]))
        if last.trace.error:
            return position, last.trace
    return None


def _meetings(landmark: Landmark, values: np.ndarray, sizes: np.ndarray, each_size: Collection[int]) -> Iterator[int]:
    """Yield where each size first meets the landmark, and where a step first does so after that size has come."""
    is_due = (values >= landmark.first) & ((values - landmark.first) % landmark.period == 0)
    for size in each_size:
        yield from np.flatnonzero(is_due & (sizes == size))[:1].tolist()
        for first in np.flatnonzero(sizes == size)[:1].tolist():  # a list of past batches then holds one of it
            yield from (first, *(first + np.flatnonzero(is_due[first:])[:1]).tolist())
