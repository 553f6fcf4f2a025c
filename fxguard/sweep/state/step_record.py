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
from ...record.state import Gauge, State
from ...repair import Site

T = TypeVar("T")


@dataclass(frozen=True)
class Stride:
    """One step, and the state that it left."""

    trace: Trace
    start: Mapping[Gauge, int]  # the gauges as it found them
    state: State
    form: Hashable  # equal for steps that make the same calls
    arguments: tuple[int, ...]  # the whole numbers among those of its calls
    lengths: tuple[int, ...]  # of the tensors that reach an output

    @property
    def numbers(self) -> tuple[int, ...]:
        return self.arguments + self.lengths

    def gauges(self, chosen: Sequence[Gauge]) -> tuple[int, ...]:
        return tuple(self.state.gauges.get(gauge, 0) for gauge in chosen)


class Strider:
    """Every step of one size has the same inputs and random numbers, so steps differ by the state alone."""

    def __init__(self, program: Program, model: nn.Module, weights: Weights, inputs: Mapping[int, Inputs]) -> None:
        self.program, self.model, self.weights, self.inputs = program, model, weights, inputs
        self.sites = {size: set[Site]() for size in inputs}  # that the steps of each size have reached
        self.taken, self.cost = 0, 0.0
        self._state = State(model)
        self._meant: Collection[str] | None = None  # what is not finite in the first step

    @staticmethod
    def run(program: Program, sizes: Collection[int], work: Callable[[Strider], T]) -> T:
        inputs = {size: program.inputs(Case(size)) for size in sizes}
        return program.execute(Case(max(sizes)), lambda model, _, lent: work(Strider(program, model, lent, inputs)))

    def take(self, size: int) -> Stride:
        """A step from the state as it is. Only one with code that is new to its size has backward and a NaN search."""
        program = self.program
        program.announce(size)
        program.clock.require()
        recorder = _Striding(program, self.model, Case(size))
        recorder.weights, recorder.clock, recorder.known = self.weights, program.clock, self.sites[size]
        start, changes = self._state.gauges, self._state.watch(recorder)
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
        return Stride(trace, start, self._state, form, arguments, lengths)

    def try_from(self, stride: Stride, gauges: Mapping[Gauge, int]) -> Stride:
        """A step from the state that `stride` left, with these gauges set. The job may never get to such a state."""
        size = stride.trace.size
        sites = set(self.sites[size])
        self.go_to(stride, gauges)
        result = self.take(size)
        self.sites[size] = sites
        return result

    def go_to(self, stride: Stride, gauges: Mapping[Gauge, int]) -> None:
        stride.state.restore(gauges)
        self._state = State(self.model)

    def _non_finite(self, output: Any, first_new: Call) -> Symptom | None:
        found = finite.non_finite(self.model, output, self.program.model, self.weights.is_lent)
        self._meant = found if self._meant is None else self._meant
        for product in (product for product, is_nan in found.items() if is_nan and product not in self._meant):
            message = f"{product} is NaN, and nothing is raised"
            guesses.require_none(message)
            return Symptom(Kind.NON_FINITE, message, first_new.site, first_new.location)
        return None


class _Striding(Recorder):
    known: Collection[Site]
    new: Sequence[Call] = ()

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        self.new = [call for call in self.calls if call.site not in self.known]
        if self.new:
            step.backward(output)


def _arguments(calls: Sequence[Call]) -> Iterator[int]:
    for call in calls:
        for _, leaf in tree.leaves((call.args, call.kwargs)):
            parts = (leaf.start, leaf.stop) if isinstance(leaf, slice) else (leaf,)
            yield from (part for part in parts if type(part) is int)


def _live_lengths(trace: Trace) -> Iterator[int]:
    """A tensor that only gathers results for later grows for ever, and does no harm."""
    live: dict[Value, None] = {}
    waiting = list(trace.results.values())
    while waiting:
        value = waiting.pop()
        if value not in live:
            live[value] = None
            waiting += value.source.inputs if value.source else ()
    return (length for value in live for length in value.shape)
