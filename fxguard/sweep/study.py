"""What a sweep found in one mode. Rules read it, and may ask it for further runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from torch import nn

from ..batches import Batches
from ..contract.records import Call, Case, Failure, Run, Value
from ..core.formula import Dim
from ..core.location import Location
from ..repair import Plan, Site
from ..run import machine
from ..run.example import Example
from ..sizes import SizeSet
from .kernel import Kernel
from .runner import Runner
from .survey import Clock


@dataclass(eq=False)
class Study:
    """All sizes here are those that one replica sees."""

    runner: Runner
    batches: Batches
    target: str  # whose kernel limits count: "cpu" or "cuda"
    clock: Clock
    seconds: float = 0.0  # this mode's share of the time limit
    runs: list[Run] = field(default_factory=list)  # the example's comes first
    failures: list[Failure] = field(default_factory=list)
    undecided: list[tuple[SizeSet, str]] = field(default_factory=list)
    modes: Sequence[Study] = ()  # the studies of every mode that is checked, including this one

    @property
    def sizes(self) -> SizeSet:
        return self.batches.local

    @property
    def training(self) -> bool:
        return self.runner.subject.training

    @property
    def device(self) -> str:
        return self.runner.subject.device.type

    @property
    def model(self) -> nn.Module:
        """The caller's model, to look at and never to run."""
        return self.runner.subject.model

    @property
    def example(self) -> Run:
        """The run on the example itself."""
        return self.runs[0]

    @property
    def inputs(self) -> Example:
        """The example's inputs, and where their samples lie."""
        return self.runner.subject.example

    def location(self, module: str = "") -> Location:
        return self.runner.subject.location(module)

    def calls(self, *names: str) -> Iterator[Call]:
        """The calls to functions of these names, in every run; with no names, every call."""
        for run in self.runs:
            yield from (call for call in run.calls if not names or call.name in names)

    def reach(self, run: Run) -> SizeSet:
        """The sizes at which a fault in this run counts. A choice of the example's rows can recur at any size."""
        return self.sizes if run.case.rows else run.sizes

    def twins(self, call: Call) -> Iterator[Call]:
        """The same call in other runs."""
        for run in self.runs if len(self.runs) <= 24 else (*self.runs[:18], *self.runs[-6:]):
            if run is not call.run and (twin := run.by_key.get(call.key)) and len(twin.inputs) == len(call.inputs):
                yield twin

    def varying(self, call: Call, value: Value) -> tuple[bool, ...]:
        """For each axis of one of the call's tensors, whether its length changes with the batch or the data."""
        position = [*call.inputs, *call.outputs].index(value)
        others = [(twin.inputs + twin.outputs)[position : position + 1] for twin in self.twins(call)]
        shapes = [value.shape, *(other[0].shape for other in others if other and other[0].rank == value.rank)]
        return tuple(len(set(ns)) > 1 or any(isinstance(n, Dim) for n in ns) for ns in zip(*shapes, strict=True))

    def run(self, case: Case) -> Run:
        """Run a case of the rule's own. Its failure does not count unless the rule reports it."""
        return self.runner.run(case)

    def trial(self, case: Case, plan: Plan) -> Run:
        """Run a case again, with extra repairs in place."""
        return self.runner.trial(case, plan)

    def witness(self, run: Run) -> Run | None:
        """A run at one size that shows what `run` shows, unless every such size is too large to run."""
        if run.real or self.runner.subject.is_meta:
            return run
        return self.runner.run(Case(run.sizes.first)) if run.sizes and self.runner.can_afford(run.sizes.first) else None

    @contextlib.contextmanager
    def undecided_if_memory_runs_out(self, work: str) -> Iterator[None]:
        """For work that could have found a fault at any size."""
        try:
            with machine.watching():
                yield
        except machine.OutOfMemory as error:
            self.undecided.append((self.sizes, f"{work} ran out of memory ({error})"))

    def spare_time(self) -> Clock:
        """Time for a rule's own probes, which the sweep cannot have used up."""
        return Clock(max(self.clock.left, self.seconds / 4))

    def kernel(self, call: Call) -> Kernel | None:
        return self.runner.kernels.of(call) if call.is_kernel else None

    def kernel_at(self, site: Site) -> Kernel | None:
        """Treat a plain function or method as a kernel, so that it can be probed alone."""
        if not site.repairable or self.runner.subject.is_meta:
            return None
        size = self.example.size
        sizes = [max(size, 2), 2 * max(size, 2) if size <= 4 else size // 2, size + 1, size - 1, 2 * size]
        return self.runner.kernels.at(site, self.runner.subject, [n for n in dict.fromkeys(sizes) if n > 0])
