"""What one run of a model leaves behind: its calls, their shapes, and how it ended."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import networkx as nx
import numpy as np
import torch

from ..core import tree
from ..core.formula import BATCH, Dim, evaluate
from ..core.location import Location
from ..repair import Site
from ..sizes import SizeSet

#: Gives a length at every size that a run stands for, as a numpy array or a plain number.
At = Callable[[int], Any]
_SELECTIONS = frozenset({"nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"})


@dataclass(eq=False)
class Value(tree.Leaf):
    """A tensor as one run saw it. A length that follows the batch is a `Dim`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    source: Call | None = None
    name: str = ""  # for a tensor that no call made: "input 0", "buffer mask", "parameter fc.weight"
    strides: tuple[int | None, ...] = ()  # None for one that follows the batch
    selected: bool = False  # its number of rows comes from a selection, and so depends on values
    users: list[Call] = field(default_factory=list, repr=False)
    data: torch.Tensor | None = field(default=None, repr=False)  # in the example's run, for masks
    device: torch.device | None = None
    requires_grad: bool | None = None  # None where the run tracks no gradients: on fake tensors, or in a checkpoint

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def channels_last(self) -> bool:
        return self.rank in (4, 5) and self.strides[1:2] == (1,) and self.shape[1] > 1 and max(self.shape[2:]) > 1

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    def spell(self, size: int) -> str:
        """The shape, with B for a first axis that is as long as the batch."""
        lengths = [
            str(n.formula.subs(dict.fromkeys(n.formula.free_symbols, BATCH))) if isinstance(n, Dim) else str(n)
            for n in self.shape
        ]
        lengths[:1] = ["B"] if lengths[:1] == [str(size)] else lengths[:1]
        return f"({', '.join(lengths)}{',' * (self.rank == 1)})"


@dataclass(eq=False)
class Call:
    """One call of a torch function or a kernel. Tensors in its arguments and result are replaced by `Value`s."""

    function: Any  # for an autograd Function, its class
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    location: Location
    run: Run = field(repr=False)
    inputs: list[Value] = field(default_factory=list, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)
    result: Any = field(default=None, repr=False)
    occurrence: int = 0  # among this run's calls of the same name at the same site
    is_kernel: bool = False  # an autograd Function, or an operator from outside torch
    sample: tuple[Any, Any] | None = field(default=None, repr=False)  # a kernel's real args and kwargs
    by_repair: bool = False  # a repair made it, in place of the model's own call
    in_place: bool = False  # it returned its first argument
    non_finite: bool = False  # set only in a run that watches values
    autocast: torch.dtype | None = None  # the type that autocast was casting to, on the device of its first tensor

    @property
    def key(self) -> tuple[Site, str, int]:
        """The same in every run that makes this call."""
        return self.site, self.name, self.occurrence

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def where(self, condition: Callable[[At], Any]) -> SizeSet:
        """The sizes of this call's run at which a condition holds: `call.where(lambda at: at(x.shape[0]) > 64)`."""
        return self.run.where(condition)

    @property
    def selects(self) -> bool:
        """Whether the number of rows that the call picks depends on values."""
        if self.name in ("__getitem__", "__setitem__"):
            return any(isinstance(i, Value) and i.dtype == torch.bool for _, i in tree.leaves(self.args[1]))
        return self.name in _SELECTIONS or (self.name == "where" and len(self.args) + len(self.kwargs) == 1)

    def ancestors(self) -> list[Call]:
        """The calls whose results reach this one, latest first."""
        return self.run.in_order(nx.ancestors(self.run.graph, self))[::-1]

    def descendants(self) -> list[Call]:
        return self.run.in_order(nx.descendants(self.run.graph, self))


@dataclass(frozen=True)
class Case:
    """The inputs of a run: a size, and optionally which rows of the example fill it."""

    size: int
    rows: tuple[int, ...] | None = None
    force: Callable[[], contextlib.AbstractContextManager[Any]] | None = None  # alters an intermediate value
    seed: int = 0


@dataclass(eq=False)
class Failure:
    """Something that went wrong, and where it surfaced."""

    kind: str  # "raises", "non-finite", "shape" or "values"
    message: str
    run: Run = field(repr=False)
    sizes: SizeSet
    site: Site
    location: Location
    call: Call | None = None
    operands: list[Value] = field(default_factory=list)  # the call's, or the raising function's local tensors
    inferred: bool = False

    def ancestors(self) -> list[Call]:
        """The calls that led here, latest first, including the one that failed."""
        starts = {v.source for v in self.operands if v.source} | ({self.call} if self.call else set())
        return self.run.in_order(starts.union(*(nx.ancestors(self.run.graph, call) for call in starts)))[::-1]


@dataclass(eq=False)
class Run:
    """One forward, with backward in training. It stands for all of `sizes`, and its lengths are those at `size`."""

    case: Case
    training: bool
    real: bool
    sizes: SizeSet = field(default_factory=SizeSet)
    calls: list[Call] = field(default_factory=list, repr=False)
    output: Any = field(default=None, repr=False)
    failure: Failure | None = None
    non_finite: dict[str, bool] = field(default_factory=dict)  # what was not finite afterwards: True if NaN
    stored_nans: list[Any] = field(default_factory=list, repr=False)  # Values and floats left in the attributes
    digest: list[torch.Tensor] = field(default_factory=list, repr=False)  # a sample of each output's values
    reads: list[Call] = field(default_factory=list, repr=False)  # calls that let values steer shapes or Python
    extension: str | None = None  # compiled code that the run called
    needs_data: bool = False  # it did something that fake tensors must not or cannot
    namespaces: list[dict[str, Any]] = field(default_factory=list, repr=False)  # the globals of the user's code
    valid_for: SizeSet = field(default_factory=SizeSet)  # of a symbolic run: the sizes that meet its guards
    inferred: bool = False  # it stands for sizes that only a pattern speaks for
    thorough: bool = False
    drew_in_python: bool = False  # it used the random numbers of Python or numpy
    skipped_backward: bool = False
    bytes: int = 0
    seconds: float = 0.0

    @property
    def size(self) -> int:
        return self.case.size

    @property
    def raised(self) -> bool:
        return self.failure is not None and self.failure.kind == "raises"

    def same_output(self, other: Run) -> bool:
        """Whether two real runs returned the same shapes, and nearly the same values."""
        if [v.shape for _, v in self.outputs()] != [v.shape for _, v in other.outputs()]:
            return False
        pairs = zip(self.digest, other.digest, strict=False)
        return all(a.dtype == b.dtype and torch.allclose(a, b, rtol=1e-3, atol=1e-5, equal_nan=True) for a, b in pairs)

    @cached_property
    def graph(self) -> nx.DiGraph[Call]:
        """Which calls feed which."""
        graph: nx.DiGraph[Call] = nx.DiGraph()
        graph.add_nodes_from((call, {"order": i}) for i, call in enumerate(self.calls))
        graph.add_edges_from((v.source, call) for call in self.calls for v in call.inputs if v.source)
        last_write: dict[Value, Call] = {}  # `x[i] = y` returns nothing, and still feeds what reads x next
        for call in self.calls:
            graph.add_edges_from((last_write[value], call) for value in call.inputs if value in last_write)
            if call.name == "__setitem__":
                last_write[call.inputs[0]] = call
        return graph

    @cached_property
    def by_key(self) -> dict[tuple[Site, str, int], Call]:
        return {call.key: call for call in self.calls}

    def in_order(self, calls: set[Call]) -> list[Call]:
        return sorted(calls, key=lambda call: self.graph.nodes[call]["order"])

    def outputs(self) -> Iterator[tuple[tree.Path, Value]]:
        return ((path, leaf) for path, leaf in tree.leaves(self.output) if isinstance(leaf, Value))

    def where(self, condition: Callable[[At], Any]) -> SizeSet:
        arrays: list[Any] = []

        def at(length: int) -> Any:
            if not isinstance(length, Dim):
                return length
            arrays[:] = arrays or [self.sizes.array()]
            return evaluate(length.formula, arrays[0])

        holds = condition(at)
        return SizeSet(arrays[0][holds]) if np.ndim(holds) else self.sizes if holds else SizeSet()
