"""Keep the traces of one program, and estimate from them the memory and the cost of another real run."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from ..contract.points import BATCH_GRID
from ..contract.records import Case, Trace
from ..grid import BATCH_AXIS, Grid, Point
from ..record.program import Program
from ..record.proof import Proof
from .footprint import Footprint, bytes_by_formula, bytes_from, largest_where

_PAIRS = 2  # past the longest run, memory is taken to grow as the square of each dimension, as attention's does


class Estimator:
    """The part of a `Runner` that runs nothing. An estimate goes by a case's size and lengths, and not by its data."""

    def __init__(self, program: Program) -> None:
        self.program, self.example = program, program.example
        self.policy, self.clock = program.policy, program.clock
        self.real: dict[Case, Trace] = {}
        self.concrete: dict[Case, Trace] = {}  # on fake tensors, at one point each
        self.proofs: list[Proof] = []
        self._reference: Trace | None = None
        self._footprint: tuple[object, Footprint] | None = None  # with what it was made from
        self._formulas: dict[Trace, Counter[tuple[Any, ...]]] = {}

    @property
    def has_reference(self) -> bool:
        return self._reference is not None

    @property
    def reference(self) -> Trace:
        """A run of two or more rows that did not raise. It shows what a right output looks like."""
        assert self._reference is not None, "only the first strategy may run without a reference"
        return self._reference

    @reference.setter
    def reference(self, trace: Trace) -> None:
        self._reference = trace

    def at_example_lengths(self) -> list[Trace]:
        """Return the real and the concrete runs in which no axis but the batch differs from the example."""
        return [trace for trace in (*self.real.values(), *self.concrete.values()) if not trace.case.lengths]

    def proofs_on(self, grid: Grid) -> list[Proof]:
        return [proof for proof in self.proofs if proof.among.grid == grid]

    def bytes_at(self, case: Case) -> float:
        """Return what a real run needs for its activations."""
        if case.lengths:
            return self._bytes_at_other_lengths(case)
        if footprint := self._batch_footprint():
            return footprint.at(case.size)
        # No run has worked yet, so go by what the failed ones had made.
        return max((trace.bytes * case.size / trace.size for trace in self.real.values()), default=0)

    def cost_at(self, case: Case) -> float:
        """Return roughly what a real run costs, in the unit of `Policy`. It is 0 until some real run has worked."""
        policy, training, needed = self.policy, self.program.training, self.bytes_at(case)
        if case.lengths:
            more_bytes = int(max(needed - self.reference.bytes, 0))
            return self.reference.cost + policy.cost(0, more_bytes, training) - policy.cost_of_a_run
        working = [trace for trace in self.real.values() if not trace.error and not trace.case.lengths]
        if not working:
            return 0.0
        by_rows = min(trace.cost * max(case.size / trace.size, 1) for trace in working)
        return max(by_rows, policy.cost(0, int(needed), training))

    def can_afford(self, case: Case) -> bool:
        """Whether a real run that is not strictly needed is small enough to be worth making."""
        return self._fits(case, self.policy.optional_bytes, self.policy.optional_size)

    def can_run(self, case: Case) -> bool:
        """Whether a real run is small enough to make, if it alone can tell what the model does."""
        return any(self._fits(case, memory, limit) for memory, limit in self.policy.probe_limits)

    def largest_within(self, allowance: int, limit: int) -> int:
        """Return the largest batch size up to `limit` whose real run needs at most `allowance` bytes."""
        return largest_where(lambda size: self.bytes_at(Case(size)) <= allowance, limit)

    def largest_to_probe(self) -> int:
        """Return the largest batch size for which `can_run` holds by its memory."""
        return max(self.largest_within(memory, limit) for memory, limit in self.policy.probe_limits)

    def _fits(self, case: Case, allowance: int, largest_batch: int) -> bool:
        if self.program.is_meta:
            return False
        if self._is_within_the_example(case):
            return True
        return case.size <= max(largest_batch, self.example.size) and self.bytes_at(case) <= allowance

    def _is_within_the_example(self, case: Case) -> bool:
        """Whether no axis is longer than in the example. Such a case is run whatever it needs, and so are two rows."""
        usual = self.example.axis_layout.lengths if self.example.axis_layout else {}
        return case.size <= max(self.example.size, 2) and all(length <= usual[axis] for axis, length in case.lengths)

    def _batch_footprint(self) -> Footprint | None:
        """Return how memory grows with the batch, or None until some run has worked."""
        measured = [trace for trace in self.at_example_lengths() if trace.calls and trace.case.is_plain]
        largest = max((trace.size for trace in measured if not trace.error), default=0)
        proofs = self.proofs_on(BATCH_GRID)
        # It is made again only when that would tell it something new, since its making takes as long as a run.
        evidence = largest.bit_length(), min(len(measured), 2), len(proofs)
        if largest and (self._footprint is None or self._footprint[0] != evidence):
            self._footprint = evidence, Footprint(measured, proofs)
        return self._footprint[1] if self._footprint else None

    def _bytes_at_other_lengths(self, case: Case) -> float:
        point = {BATCH_AXIS: case.size, **dict(case.lengths)}
        for proof in self.proofs:
            if not proof.trace.error and case in proof.reached:
                if proof.trace not in self._formulas:
                    self._formulas[proof.trace] = bytes_by_formula(proof.trace)
                needed = bytes_from(self._formulas[proof.trace], point)
                if math.isfinite(needed):  # past the call that raises, a formula may divide by a length of zero
                    return needed
        traces = (*self.real.values(), *self.concrete.values())
        working = [trace for trace in traces if trace.case.lengths and not trace.error]
        longest = sorted(working, key=lambda trace: -trace.bytes / trace.size)[: len(point)]
        return min(self._extrapolated(trace, point) for trace in (self.reference, *longest))

    def _extrapolated(self, trace: Trace, point: Point) -> float:
        """Return the bytes of a run, scaled to another point."""
        layout = self.example.axis_layout
        assert layout is not None
        growth = point[BATCH_AXIS] / trace.size
        for axis, length in {**layout.lengths, **dict(trace.case.lengths)}.items():
            ratio = point[axis] / length
            growth *= ratio ** (layout.ties(axis) * (_PAIRS if ratio > 1 else 1))
        return trace.bytes * growth
