"""What a rule may ask about a model in one mode. The engine supplies what is abstract here."""

from __future__ import annotations

import abc
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import nn

from ..batches import Batches
from ..core import tree
from ..core.formula import Dim
from ..core.location import Location
from ..core.policy import Policy
from ..grid import BATCH_AXIS, Grid
from ..repair import Plan, Site
from ..sizes import SizeSet
from .cover import Cover, Failure
from .kernel import Kernel, Probes
from .listener import Listener
from .loader import LoaderFacts
from .records import At, Call, Case, Value


class ExampleInputs(Protocol):
    """The example's inputs, and where their samples lie."""

    @property
    def inputs(self) -> tree.Inputs: ...

    @property
    def size(self) -> int: ...

    @property
    def axes(self) -> Mapping[tree.Path, int]: ...  # the batch axis of each batched tensor

    @property
    def lists(self) -> frozenset[tree.Path]: ...  # lists with one item per sample

    @property
    def regular(self) -> bool: ...  # whether each shape follows from the size alone


@dataclass(frozen=True, eq=False, repr=False)
class Study(abc.ABC):
    """All sizes here are those that one replica sees. Each rule gets a study of its own.

    In a study that has a `grid`, every set of sizes holds the numbers of that grid's points.
    """

    model: nn.Module  # the caller's, to look at and never to run
    inputs: ExampleInputs
    training: bool
    device: str  # where the runs are: "cpu" or "cuda"
    target: str  # whose kernel limits count
    batches: Batches
    loader: LoaderFacts  # all empty if there is none
    policy: Policy
    runs: list[Cover]  # the example's comes first
    failures: list[Failure]
    undecided: list[tuple[SizeSet, str]]  # each with its reason; a rule may add to them
    unchecked: list[str]  # what the rule could not look at; each reads well after "Not checked:" in the scope
    modes: Sequence[Study]  # the studies of every mode that is checked, including this one
    later_failures: list[Failure]  # those that show only after other steps, which `run.case.before` names
    grid: Grid | None  # only a rule with `any_axis` is given a study that has one
    across: Study | None  # for a study at the example's lengths, that of the whole grid

    @property
    def sizes(self) -> SizeSet:
        return self.batches.local

    @property
    def example(self) -> Cover:
        """The run on the example itself."""
        return self.runs[0]

    def calls(self, *names: str) -> Iterator[Call]:
        """Yield the calls to functions of these names, in every run; with no names, every call."""
        for run in self.runs:
            yield from (call for call in run.calls if not names or call.name in names)

    def reach(self, run: Cover) -> SizeSet:
        """Return the sizes at which a fault in this run counts.

        A choice of the example's rows can recur at any size.
        """
        if (run.case.samples or run.case.rows) and run.failure and run.failure.sizes:
            return run.failure.sizes
        return self.sizes if run.case.rows else run.sizes

    def other_axis(self, sizes: SizeSet) -> str:
        """Return the axes besides the batch that these points depend on, in words: "side", or nothing."""
        names = self.grid.axes_behind(sizes, self.sizes) if self.grid else ()
        return " or ".join(name for name in names if name != BATCH_AXIS)

    def twins(self, call: Call, same_inputs: bool = True) -> Iterator[Call]:
        """Yield the same call in other runs. With `same_inputs`, only where it is given as many tensors."""
        first, last = self.policy.twin_runs
        for run in (*self.runs[:first], *self.runs[first:][-last:]):
            is_comparable = run is not call.run and not run.case.samples  # chosen samples have other lengths too
            twin = run.by_key.get(call.key) if is_comparable else None
            if twin is not None and (not same_inputs or len(twin.inputs) == len(call.inputs)):
                yield twin

    def varying(self, call: Call, value: Value) -> tuple[bool, ...]:
        """Return, for each axis of one of the call's tensors, whether its length changes with the batch or the data."""
        position = [*call.inputs, *call.outputs].index(value)
        others = [(twin.inputs + twin.outputs)[position : position + 1] for twin in self.twins(call)]
        shapes = [value.shape, *(other[0].shape for other in others if other and other[0].rank == value.rank)]
        return tuple(len(set(ns)) > 1 or any(isinstance(n, Dim) for n in ns) for ns in zip(*shapes, strict=True))

    @abc.abstractmethod
    def module(self, path: str) -> nn.Module:
        """Return the module at a path, as `model.get_submodule` does, which scripted modules lack."""

    @abc.abstractmethod
    def location(self, module: str = "") -> Location:
        """Return where a module's forward is defined."""

    @abc.abstractmethod
    def spans_replicas(self, module: str) -> bool:
        """Whether a layer counts over all replicas. One replica's rows cannot fail it, so runs keep it in eval mode."""

    @abc.abstractmethod
    def can_repair(self, site: Site) -> bool:
        """Whether a repair can be put at this site. `trial` raises for one that cannot."""

    @abc.abstractmethod
    def where(self, condition: Callable[[Cover, At], Any]) -> SizeSet:
        """Return `run.where` over all runs. Sizes that a pattern speaks for are probed again, for this condition."""

    @abc.abstractmethod
    def run(self, case: Case) -> Cover:
        """Run a case of the rule's own. Its failure does not count unless the rule reports it."""

    @abc.abstractmethod
    def explore(self, cases: Iterable[Case]) -> Iterator[Cover]:
        """Run as many of the cases as the policy allows. If `time_limit` ends that, every size is undecided."""

    @abc.abstractmethod
    def listen(self, case: Case, listener: Listener) -> Cover | None:
        """Run a case's forward, and show its tensors to the listener. None for a model with no values."""

    @abc.abstractmethod
    def trial(self, case: Case, plan: Plan) -> Cover:
        """Run a case again, with extra repairs in place."""

    @abc.abstractmethod
    def witness(self, run: Cover) -> Cover | None:
        """Return a run at one size that shows what `run` shows, unless every such size is too large to run."""

    @abc.abstractmethod
    def kernel(self, call: Call) -> Kernel | None: ...

    @abc.abstractmethod
    def kernel_at(self, site: Site) -> Kernel | None:
        """Treat a plain function or method as a kernel, so that it can be probed alone."""

    @abc.abstractmethod
    def probe(self, kernel: Kernel, rows: int) -> Probes:
        """Call a kernel alone, at enough row counts to speak for all up to `rows`."""
