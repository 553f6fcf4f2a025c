"""Run a model on fake tensors with a symbol for each axis, so that one run stands for a whole region of the grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import sympy

from ..contract.records import Call, Case, Trace, Value
from ..core import private, tree
from ..core.formula import Dim, by_symbol, evaluate, symbol
from ..grid import BATCH_AXIS, Grid
from ..repair import Site
from ..sizes import SizeSet, union
from . import shape_rules
from .program import Program
from .recorder import NeedsData, needing_fakes
from .shape_rules import Given, hint
from .symbolic import Boundary, Invoker, fake_inputs, run_on_fakes, strides_of


class Break(NamedTuple):
    """Points that take a run's path as far as one call, which raises there."""

    call: Call
    points: SizeSet


class _Condition(NamedTuple):
    formula: Any
    needed_by: Call | None = None  # with none, the other points only take another path


@dataclass(frozen=True, eq=False)
class Proof:
    trace: Trace
    ruled: frozenset[Call]  # the calls whose result a shape rule gave
    work: int  # see Policy.formula_work
    everything: SizeSet
    #: The points that fail each of its conditions, in order, with the call that raises there if one does.
    exits: tuple[tuple[SizeSet, Call | None], ...]

    @cached_property
    def points(self) -> SizeSet:
        """Those that take its whole path."""
        return self.everything - union(points for points, _ in self.exits)

    @cached_property
    def breaks(self) -> list[Break]:
        left, found = self.everything, dict[Call, SizeSet]()
        for points, call in self.exits:
            if call is not None and left & points:
                found[call] = left & points | found.get(call, ())
            left -= points
        return list(map(Break._make, found.items()))

    @cached_property
    def reached(self) -> SizeSet:
        return self.points | union(points for _, points in self.breaks)

    def past(self, sites: Collection[Site]) -> Proof:
        """As if the calls at these sites never raised, which is what a repair there is for."""
        return replace(self, exits=tuple(each for each in self.exits if each[1] is None or each[1].site not in sites))


def run_over_grid(
    program: Program, case: Case, grid: Grid, earlier: Sequence[Trace], boundary: Boundary | None
) -> Proof:
    """The code chooses as it does at the case's point. Raises NeedsData if the model cannot run without data."""
    trace, invoker, symbols = run_with_symbols(program, case, earlier, boundary)
    sizes = by_symbol(grid.coordinates)
    coordinates = {theirs: sizes[ours] for theirs, ours in symbols.items()}
    # Any other symbol is a length that depends on the data, and so says nothing about the points.
    formulas = {formula for formula, _ in invoker.conditions() if formula.free_symbols <= symbols.keys()}
    try:
        failing = {formula: grid.everything - grid.points(evaluate(formula, coordinates)) for formula in formulas}
    except NotImplementedError as error:
        raise NeedsData(str(error)) from error
    exits = [(failing[formula], call) for formula, call in dict.fromkeys(invoker.conditions()) if failing.get(formula)]
    return Proof(trace, frozenset(invoker.ruled), invoker.work, grid.everything, tuple(exits))


def run_with_symbols(
    program: Program, case: Case, earlier: Sequence[Trace], boundary: Boundary | None
) -> tuple[Trace, _RuledInvoker, dict[Any, Any]]:
    """Gives the trace, what made its calls, and our symbol for each of torch's. The case must name every length."""
    hints = {BATCH_AXIS: case.size, **dict(case.lengths)}
    with needing_fakes():
        fakes = private.Fakes(may_be_one=True)
        sizes = {name: fakes.axis(name, size) for name, size in hints.items()}
    symbols = {shape_rules.formula(size): symbol(name) for name, size in sizes.items()}
    invoker = _RuledInvoker(fakes, earlier, boundary)
    invoker.hints = {shape_rules.formula(size): hint(size) for size in sizes.values()}
    invoker.most_work = program.policy.formula_work
    inputs = fake_inputs(program, fakes, sizes.pop(BATCH_AXIS), sizes)
    return run_on_fakes(program, case, inputs, invoker, symbols), invoker, symbols


class _RuledInvoker(Invoker):
    """Uses the shape rules, and keeps their conditions in order with torch's guards."""

    hints: dict[Any, int]  # the value of each of torch's symbols
    most_work: int
    work = 0  # see Policy.formula_work

    def __init__(self, fakes: private.Fakes, earlier: Sequence[Trace], boundary: Boundary | None) -> None:
        super().__init__(fakes, earlier, boundary)
        self.ruled: set[Call] = set()
        self._conditions: list[_Condition] = []
        self._guards: set[Any] = set()

    def conditions(self) -> list[_Condition]:
        for guard in self.fakes.guards():
            if guard not in self._guards:
                self._guards.add(guard)
                self._conditions.append(_Condition(guard))
        return self._conditions

    def shortcut(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call.name not in shape_rules.RULES or "out" in kwargs:
            return None
        twins = (trace.by_key[call.key] for trace in self.earlier if not trace.error and call.key in trace.by_key)
        twin, tensors = next((each for each in twins if _is_like(call, each)), None), tree.tensors((args, kwargs))
        if twin is None or not isinstance(twin.result, Value) or not all(map(_is_contiguous, tensors)):
            return None
        lengths = [length for tensor in tensors for length in tensor.shape if not isinstance(length, int)]
        if not all(map(hint, lengths)):
            return None
        outcome = shape_rules.RULES[call.name](Given(call, args, kwargs, twin.result.shape))
        if outcome is None:
            return None
        self.conditions().extend(_Condition(sympy.Ge(shape_rules.formula(n), 1, evaluate=False)) for n in lengths)
        if not self._meets(outcome.needs, call) or not self._meets(outcome.assumes, None):
            return None
        self.ruled.add(call)
        return tensors[0] if twin.in_place else self._tensor(outcome.shape, twin.result, tensors[0].device)

    def on_any_device(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        lengths = {shape_rules.formula(n) for tensor in tree.tensors((args, kwargs)) for n in tensor.shape}
        self.work += sum(map(_intricacy, lengths))
        if self.work > self.most_work:
            raise NeedsData("the formulas of its lengths are too intricate")
        return super().on_any_device(run, *args, **kwargs)

    def _meets(self, formulas: Sequence[Any], call: Call | None) -> bool:
        """Where this run does not, torch makes the call, and adds its own guards."""
        if not all(evaluate(formula, self.hints) for formula in formulas):
            return False
        self._conditions += [_Condition(formula, call) for formula in formulas]
        return True

    def _tensor(self, shape: Sequence[Any], usual: Value, device: Any) -> Any:
        key = tuple(map(shape_rules.formula, shape)), usual.dtype, device
        if key not in self.known:
            self.known[key] = self.fakes.empty(shape, usual.dtype, device, strides_of(shape, range(len(shape))))
        return self.fakes.alias(self.known[key])


@functools.lru_cache(maxsize=1024)
def _intricacy(formula: Any) -> int:
    """A plain sum or product costs sympy next to nothing. A division does, and more so if it is inside another."""
    inner = sum(map(_intricacy, formula.args))
    return 1 + 2 * inner if formula.is_Function else inner


def _is_contiguous(tensor: Any) -> bool:
    """Going by this run's numbers, which adds no guard."""
    if not private.is_plain_fake(tensor):
        return False
    shape = list(map(hint, tensor.shape))
    return list(map(hint, tensor.stride())) == strides_of(shape, range(len(shape)))


def _is_like(call: Call, twin: Call) -> bool:
    """Whether the calls differ only in lengths that follow an axis, and no weight has such a length."""
    mine, theirs = (dict(tree.leaves((each.args, each.kwargs))) for each in (call, twin))
    if list(mine) != list(theirs) or call.function is not twin.function:
        return False
    weights = [] if call.name in shape_rules.JOINING else call.inputs[1:]
    if any(isinstance(length, Dim) for weight in weights for length in weight.shape):
        return False
    may_vary = call.name == "interpolate"  # it alone takes lengths as arguments
    return all(_is_alike(mine[path], theirs[path], may_vary) for path in mine)


def _is_alike(new: Any, old: Any, may_vary: bool) -> bool:
    if isinstance(new, Dim):
        return may_vary
    if not isinstance(new, Value) or not isinstance(old, Value):
        return not isinstance(old, Value) and isinstance(new, (bool, int, float, str, type(None))) and new == old
    if (new.dtype, new.rank) != (old.dtype, old.rank):
        return False
    return all(isinstance(mine, Dim) or mine == theirs for mine, theirs in zip(new.shape, old.shape, strict=True))
