"""What a trace is taken to prove."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch

from ..core import tree
from ..core.formula import BATCH, Dim, evaluate, symbol
from ..grid import BATCH_AXIS, Grid
from ..sizes import SizeSet
from .points import Points, point_of
from .records import At, Call, CallKey, Case, Kind, Symptom, Trace, Value

if TYPE_CHECKING:
    import networkx as nx

_RTOL, _ATOL = 1e-3, 1e-5  # two ways to one result may round differently


class Basis(enum.Enum):
    """Why a trace may speak for its sizes."""

    RAN = enum.auto()  # it is a real run at that size
    PROVEN = enum.auto()  # by shapes, on fake tensors
    INFERRED = enum.auto()  # from a pattern among other sizes


@dataclass(frozen=True, eq=False, kw_only=True)
class Failure(Symptom):
    """A symptom, with the points at which it counts."""

    run: Cover = field(repr=False)
    points: Points
    inferred: bool = False

    @property
    def sizes(self) -> SizeSet:
        """The points as a rule sees them."""
        return self.points.numbers

    def ancestors(self) -> list[Call]:
        """Return the calls that led here, latest first, including the one that failed."""
        starts = [self.call, *(value.source for value in self.operands)]
        return self.run.reached_from(filter(None, starts), backwards=True)


@dataclass(frozen=True, eq=False)
class Cover:
    """A trace that stands for all of `points`. Its lengths are those at its own point. Rules know this class as `Run`.

    Each cover has its own copies of the trace's calls and values, which lead back to it through `call.run`. So
    `call.where` knows the points, and one trace can serve several rounds unchanged.
    """

    trace: Trace
    points: Points
    basis: Basis
    symptom: Symptom | None = None  # the trace's error, or what was wrong with its result
    fails_at: Points | None = None  # where the symptom counts, if not at `points`
    shapes: Mapping[Value, tuple[int, ...]] = field(default_factory=dict, repr=False)  # with inferred formulas

    def speaking_for(self, points: Points, basis: Basis | None = None) -> Cover:
        """Return the same run as a cover of other points."""
        return replace(self, points=points, basis=basis or self.basis)

    def failing_at(self, points: Points) -> Cover:
        """Return the same run as one that decides no point, and whose symptom counts at these."""
        return replace(self, points=points.none, fails_at=points)

    @property
    def failing(self) -> Points:
        """The points at which the symptom counts."""
        if self.symptom is None:
            return self.points.none
        return self.points if self.fails_at is None else self.fails_at

    @property
    def sizes(self) -> SizeSet:
        """The points as a rule sees them: batch sizes, or on a grid with other axes the numbers of its points."""
        return self.points.numbers

    @property
    def grid(self) -> Grid | None:
        """None if the batch is the only axis."""
        return self.points.grid if self.points.has_other_axes else None

    @property
    def case(self) -> Case:
        return self.trace.case

    @property
    def size(self) -> int:
        return self.trace.size

    @property
    def batch(self) -> Dim:
        """The size as a length, for `where`."""
        return Dim(self.size, BATCH)

    @property
    def lengths(self) -> dict[str, Dim]:
        """The same for each other axis of the grid."""
        return {name: Dim(length, symbol(name)) for name, length in self.point.items() if name != BATCH_AXIS}

    @property
    def point(self) -> dict[str, int]:
        """The size that each axis has in the trace itself."""
        return point_of(self.points.grid, self.case)

    @property
    def real(self) -> bool:
        return self.trace.real

    @property
    def inferred(self) -> bool:
        return self.basis is Basis.INFERRED

    @property
    def raised(self) -> bool:
        return self.symptom is not None and self.symptom.kind is Kind.RAISES

    @cached_property
    def _copies(self) -> _Copies:
        return _Copies(self)

    @cached_property
    def calls(self) -> list[Call]:
        return list(self._copies.calls.values())

    @cached_property
    def reads(self) -> list[Call]:
        return [self._copies.calls[call] for call in self.trace.reads]

    @cached_property
    def output(self) -> Any:
        return self._copies.of(self.trace.output)

    @cached_property
    def stored_nans(self) -> list[Any]:
        return self._copies.of(list(self.trace.stored_nans))

    @cached_property
    def failure(self) -> Failure | None:
        return self.failure_of(self.symptom, self.failing) if self.symptom else None

    def failure_of(self, symptom: Symptom, points: Points, inferred: bool = False) -> Failure:
        """Return a symptom of the trace as a failure at these points, in terms of this cover's calls and values."""
        call = symptom.call and self._copies.calls[symptom.call]
        fields = {**vars(symptom), "call": call, "operands": self._copies.of(list(symptom.operands))}
        return Failure(**fields, run=self, points=points, inferred=inferred)

    @cached_property
    def by_key(self) -> dict[CallKey, Call]:
        return {call.key: call for call in self.calls}

    def outputs(self) -> Iterator[tuple[tree.Path, Value]]:
        """Yield the tensors and arrays that the model returned, also those inside a distribution or another object."""
        return ((path, self._copies.value(value)) for path, value in self.trace.results.items())

    def same_output(self, other: Cover) -> bool:
        """Whether two real runs returned the same shapes, and nearly the same values."""
        if [v.shape for _, v in self.outputs()] != [v.shape for _, v in other.outputs()]:
            return False
        pairs = zip(self.trace.digest, other.trace.digest, strict=False)
        return all(a.dtype == b.dtype and torch.allclose(a, b, _RTOL, _ATOL, equal_nan=True) for a, b in pairs)

    def where(self, condition: Callable[[At], Any]) -> SizeSet:
        """Return the sizes at which a condition on lengths holds. `at` gives a length at all of them at once."""

        def holds(coordinates: Mapping[Any, Any]) -> Any:
            return condition(lambda n: evaluate(n.formula, coordinates) if isinstance(n, Dim) else n)

        return self.points.where(holds).numbers

    def largest(self, length: int) -> int:
        """Return the most that a length is at any of the points."""
        return self.points.largest(length.formula) if isinstance(length, Dim) else length

    @cached_property
    def graph(self) -> nx.DiGraph[Call]:
        """Which calls feed which."""
        import networkx as nx  # here, since a saved model loads this file and never needs a graph

        graph: nx.DiGraph[Call] = nx.DiGraph()
        graph.add_nodes_from((call, {"order": i}) for i, call in enumerate(self.calls))
        graph.add_edges_from((v.source, call) for call in self.calls for v in call.inputs if v.source)
        last_write: dict[Value, Call] = {}  # `x[i] = y` returns nothing, and still feeds what reads x next
        for call in self.calls:
            graph.add_edges_from((last_write[value], call) for value in call.inputs if value in last_write)
            if call.name == "__setitem__":
                last_write[call.inputs[0]] = call
        return graph

    def in_order(self, calls: set[Call]) -> list[Call]:
        return sorted(calls, key=lambda call: self.graph.nodes[call]["order"])

    def reached_from(self, starts: Iterable[Call], backwards: bool = False) -> list[Call]:
        """Return these calls and all that they feed, in order; or backwards, all that feed them, latest first."""
        import networkx as nx

        search = nx.ancestors if backwards else nx.descendants
        found = self.in_order({call for start in set(starts) for call in (start, *search(self.graph, start))})
        return found[::-1] if backwards else found


class _Copies:
    """One cover's calls and values, each under the trace's own."""

    def __init__(self, cover: Cover) -> None:
        self.shapes = cover.shapes
        self.values: dict[Value, Value] = {}
        self.calls = {call: replace(call) for call in cover.trace.calls}
        for call in self.calls.values():
            call.run = cover
            call.args = self.of(call.args)
            call.kwargs = {name: self.of(argument) for name, argument in call.kwargs.items()}
            call.inputs = list(map(self.value, call.inputs))
            call.outputs = list(map(self.value, call.outputs))
            call.result = self.of(call.result)

    def of(self, node: Any) -> Any:
        return tree.substitute(node, Value, self.value)

    def value(self, original: Value) -> Value:
        if original not in self.values:
            self.values[original] = replace(
                original,
                shape=self.shapes.get(original, original.shape),
                source=original.source and self.calls.get(original.source),
                users=[self.calls[user] for user in original.users if user in self.calls],
            )
        return self.values[original]
