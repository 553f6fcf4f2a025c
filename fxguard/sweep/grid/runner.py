"""The traces of one program at points of the grid, and what a real run at a point would take."""

from __future__ import annotations

import contextlib
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from ...contract.cover import Cover
from ...contract.records import Case, Trace
from ...grid import BATCH_AXIS, Grid, Point
from ...isolate.machine import NoEngine, OutOfMemory
from ...record.repeats import run_fairly
from ...record.symbolic import run_concrete
from ...record.symbolic_grid import Proof, run_over_grid
from ...sizes import SizeSet
from ..footprint import bytes_by_formula, bytes_from
from ..runner import Runner

_PAIRS = 2  # past the longest run, memory is taken to grow as the square of each dimension, as attention's does


class PointRunner:
    """A cover that it gives stands for its own point alone. `line` has made the runs at the example's lengths."""

    def __init__(self, line: Runner, grid: Grid, runnable: SizeSet) -> None:
        """There are inputs for the `runnable` points alone."""
        self.line, self.grid, self.runnable = line, grid, runnable
        self.program, self.policy, self.clock = line.program, line.policy, line.clock
        self.real: dict[int, Trace] = {}
        self.concrete: dict[int, Trace] = {}  # on fake tensors
        self.proofs: list[Proof] = []
        self.proves_nothing = False  # the first symbolic run needed data
        self.without_engine = ""  # says so if cuDNN found no kernel at some point
        self._formulas: dict[Trace, Counter[tuple[Any, ...]]] = {}

    def with_repairs(self, line: Runner, stale: Collection[Trace], keeps_proofs: bool) -> PointRunner:
        """The next round's runner. `line` is that round's already.

        Proofs that are kept take each repair on trust. That serves to see what lies behind it, and for no verdict.
        """
        repaired = {site for site, _ in line.program.plan}

        def holds(trace: Trace) -> bool:
            return trace not in stale and not self.line.cover(trace).symptom

        result = PointRunner(line, self.grid, self.runnable)
        result.real = {number: trace for number, trace in self.real.items() if holds(trace)}
        result.concrete = {number: trace for number, trace in self.concrete.items() if holds(trace)}
        result.proofs = [proof.past(repaired) for proof in self.proofs if keeps_proofs and holds(proof.trace)]
        result.proves_nothing = self.proves_nothing
        return result

    @property
    def traces(self) -> list[Trace]:
        return [*self.real.values(), *self.concrete.values()]

    @property
    def reference(self) -> Trace:
        assert self.line.reference is not None
        return self.line.reference

    @property
    def usual_point(self) -> Point:
        """That of the reference, whose batch size may not have been asked for."""
        return {BATCH_AXIS: self.reference.size, **self.grid.example_lengths}

    def case(self, number: int) -> Case:
        lengths = self.grid.point(number)
        size = lengths.pop(BATCH_AXIS)
        return Case(size, lengths=() if lengths == self.grid.example_lengths else tuple(lengths.items()))

    def run(self, number: int) -> Cover:
        """A real run. It may raise OutOfTime and OutOfMemory."""
        if number not in self.real:
            case, cost = self.case(number), self.cost_at(number)
            if case not in self.line.real and cost > self.policy.trifling_cost:
                self.clock.require(cost)
            known = self.line.real.get(case)
            try:
                self.real[number] = known or run_fairly(self.program, case, self.reference, self.clock)
            except NoEngine as error:
                self.without_engine = error.reason()
                raise
        return self._cover(self.real[number], number)

    def run_if_it_fits(self, number: int) -> Cover | None:
        with contextlib.suppress(OutOfMemory):
            if number in self.real or self.can_run(number):
                return self.run(number)
        return None

    def run_without_data(self, number: int) -> Cover:
        if number not in self.concrete:
            case, line = self.case(number), self.line
            self.concrete[number] = run_concrete(
                self.program, case.size, line.evidence(), line.boundary(), case.lengths
            )
        return self._cover(self.concrete[number], number)

    def prove(self, point: Point) -> Proof:
        """A symbolic run that takes this point's path."""
        number = self.grid.number(point)
        proof = next((proof for proof in self.proofs if number in proof.reached or point == _point_of(proof)), None)
        if proof is None:
            lengths = tuple((name, size) for name, size in point.items() if name != BATCH_AXIS)
            if self.program.plan and number and self.can_afford(number):  # it shows the calls that the repairs make
                with contextlib.suppress(OutOfMemory):
                    self.run(number)
            case = Case(point[BATCH_AXIS], lengths=lengths)
            evidence = [self.reference, *self.line.evidence(), *self.real.values()]
            proof = run_over_grid(self.program, case, self.grid, evidence, self.line.boundary())
            self.proofs.append(proof)
        return proof

    def cover(self, trace: Trace, points: SizeSet) -> Cover:
        return replace(self.line.cover(trace), sizes=points, grid=self.grid)

    def _cover(self, trace: Trace, number: int) -> Cover:
        return self.cover(trace, SizeSet([number]))

    def bytes_at(self, point: Point) -> float:
        """What a real run needs for its activations."""
        number = self.grid.number(point)
        for proof in self.proofs:
            trace = proof.trace
            if number in proof.reached and not trace.error:
                if trace not in self._formulas:
                    self._formulas[trace] = bytes_by_formula(trace)
                needed = bytes_from(self._formulas[trace], point)
                if math.isfinite(needed):  # past the call that raises, a formula may divide by a length of zero
                    return needed
        longest = sorted(
            (trace for trace in self.traces if not trace.error), key=lambda trace: -trace.bytes / trace.size
        )
        return min(self._extrapolated(trace, point) for trace in (self.reference, *longest[: len(self.grid.axes)]))

    def _extrapolated(self, trace: Trace, point: Point) -> float:
        axis_layout = self.program.example.axis_layout
        assert axis_layout is not None
        growth = [point[BATCH_AXIS] / trace.size]
        for name, length in {**axis_layout.lengths, **dict(trace.case.lengths)}.items():
            ratio = point[name] / length
            growth.append(ratio ** (axis_layout.ties(name) * (_PAIRS if ratio > 1 else 1)))
        return trace.bytes * math.prod(growth)

    def cost_at(self, number: int) -> float:
        """Roughly what a real run costs."""
        more = max(self.bytes_at(self.grid.point(number)) - self.reference.bytes, 0)
        return self.reference.cost + self.policy.cost(0, int(more), self.program.training) - self.policy.cost_of_a_run

    def can_afford(self, number: int) -> bool:
        """Whether a real run that is not strictly needed is small enough to be worth making."""
        return self._fits(number, self.policy.optional_bytes, self.policy.optional_size)

    def can_run(self, number: int) -> bool:
        """The same for a run that alone can tell what the model does."""
        return any(self._fits(number, memory, limit) for memory, limit in self.policy.probe_limits)

    def _fits(self, number: int, allowance: int, limit: int) -> bool:
        point = self.grid.point(number)
        if self.program.is_meta or number not in self.runnable or point[BATCH_AXIS] > max(limit, self.reference.size):
            return False
        return self.bytes_at(point) <= allowance or all(point[name] <= size for name, size in self.usual_point.items())


def _point_of(proof: Proof) -> Point:
    return {BATCH_AXIS: proof.trace.size, **dict(proof.trace.case.lengths)}
