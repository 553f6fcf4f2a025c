"""Take steps on one copy of the model, and reduce each to the whole numbers in which steps can differ."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn

from ...contract.records import Call, Case, Kind, Symptom, Trace, Value
from ...core import tree
from ...core.tree import Inputs
from ...isolate import guesses
from ...isolate.weights import Weights
from ...record import finite, step
from ...record.program import Program, own_copy
from ...record.recorder import Recorder
from ...record.state import State, StateInteger
from ...repair import Site

T = TypeVar("T")


@dataclass(frozen=True)
class StepRecord:
    """One step, and the state that it left."""

    trace: Trace
    start: Mapping[StateInteger, int]  # the state integers as it found them
    state: State
    form: Hashable  # equal for steps that make the same calls
    arguments: tuple[int, ...]  # the whole numbers among those of its calls
    lengths: tuple[int, ...]  # of the tensors that reach an output

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.arguments + self.lengths

    def integers(self, chosen: Sequence[StateInteger]) -> tuple[int, ...]:
        """Return the values that the step left in these state integers."""
        return tuple(self.state.integers.get(integer, 0) for integer in chosen)


class StepTaker:
    """Takes steps on one copy. All of one size have the same inputs and seed, so they differ by the state alone."""

    def __init__(self, program: Program, model: nn.Module, weights: Weights, inputs: Mapping[int, Inputs]) -> None:
        self.program, self.model, self.weights, self.inputs = program, model, weights, inputs
        self.sites = {size: set[Site]() for size in inputs}  # that the steps of each size have reached
        self.taken, self.cost = 0, 0.0
        self._state = State(model)
        self._meant: Collection[str] | None = None  # what is not finite in the first step

    @staticmethod
    def run(program: Program, sizes: Collection[int], work: Callable[[StepTaker], T]) -> T:
        """Call `work` with a taker for steps of these sizes, on a fresh copy of the model."""
        inputs = {size: program.inputs(Case(size)) for size in sizes}
        return program.execute(Case(max(sizes)), lambda model, _, lent: work(StepTaker(program, model, lent, inputs)))

    def take(self, size: int) -> StepRecord:
        """Take a step from the state as it is. Backward and the search for NaN run only if it reaches new code."""
        program = self.program
        program.announce(size)
        program.clock.require()
        recorder = _StepRecorder(program, self.model, Case(size))
        recorder.weights, recorder.clock, recorder.known = self.weights, program.clock, self.sites[size]
        start, changes = self._state.integers, self._state.watch(recorder)
        output, error = step.take_step(self.model, own_copy(self.inputs[size]), recorder.case, recorder)
        self._state = State(self.model)
        trace = recorder.trace(changed_state=changes(self._state))
        if recorder.new and not error:
            trace = replace(trace, error=self._non_finite(output, recorder.new[0]))
            nn.Module.zero_grad(self.model)
        self.sites[size].update(call.site for call in recorder.new)
        self.taken, self.cost = self.taken + 1, self.cost + trace.cost
        arguments, lengths = tuple(_arguments(trace.calls)), tuple(_live_lengths(trace))
        form = hash(tuple(call.key for call in trace.calls)), len(arguments), len(lengths)
        return StepRecord(trace, start, self._state, form, arguments, lengths)

    def try_from(self, record: StepRecord, integers: Mapping[StateInteger, int]) -> StepRecord:
        """Take a step from the state that `record` left, with these integers set. The job may never get there."""
        size = record.trace.size
        sites = set(self.sites[size])
        self.go_to(record, integers)
        result = self.take(size)
        self.sites[size] = sites
        return result

    def go_to(self, record: StepRecord, integers: Mapping[StateInteger, int]) -> None:
        """Put back the state that `record` left, with these integers set."""
        record.state.restore(integers)
        self._state = State(self.model)

    def _non_finite(self, output: Any, first_new: Call) -> Symptom | None:
        """Return the symptom of a NaN that the first step did not have."""
        found = finite.non_finite(self.model, output, self.program.model, self.weights.is_lent)
        self._meant = found if self._meant is None else self._meant
        for product in (product for product, is_nan in found.items() if is_nan and product not in self._meant):
            message = f"{product} is NaN, and nothing is raised"
            guesses.require_none(message)
            return Symptom(Kind.NON_FINITE, message, first_new.site, first_new.location)
        return None


class _StepRecorder(Recorder):
    known: Collection[Site]
    new: Sequence[Call] = ()

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        self.new = [call for call in self.calls if call.site not in self.known]
        if self.new:
            step.backward(output)


def _arguments(calls: Sequence[Call]) -> Iterator[int]:
    """Yield the whole numbers among the calls' arguments, with the ends of slices."""
    for call in calls:
        for _, leaf in tree.leaves((call.args, call.kwargs)):
            parts = (leaf.start, leaf.stop) if isinstance(leaf, slice) else (leaf,)
            yield from (part for part in parts if type(part) is int)


def _live_lengths(trace: Trace) -> Iterator[int]:
    """Yield the lengths of the tensors that reach an output. One that only gathers results may grow freely."""
    live: dict[Value, None] = {}
    waiting = list(trace.results.values())
    while waiting:
        value = waiting.pop()
        if value not in live:
            live[value] = None
            waiting += value.source.inputs if value.source else ()
    return (length for value in live for length in value.shape)
