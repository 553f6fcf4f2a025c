"""Run a model on fake tensors, so that one run stands for every point that takes the same path."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ..contract.points import Points, point_of
from ..contract.records import Call, Case, Trace
from ..core import private, tree
from ..core.formula import symbol
from ..core.tree import Inputs
from ..errors import describe
from ..grid import BATCH_AXIS
from ..isolate import sandbox
from ..isolate.machine import OutOfMemory
from . import shape_rules
from .builtin_overrides import overridden_builtins
from .invoker import Invoker, KernelStandIn
from .own_backward import skip_updates, stand_in_for_backward
from .program import Program
from .proof import Exit, Proof
from .recorder import NeedsData, Recorder, needing_fakes
from .step import take_step


def run_symbolic(
    program: Program,
    hint: Case,
    among: Points,
    earlier: Sequence[Trace],
    kernels: KernelStandIn | None,
    watches_extensions: bool = True,
) -> Proof:
    """Run with a symbol for each axis of a grid, and return the proof for those of `among` that take the same path.

    Wherever the code must choose, it does as it would at `hint`. The `earlier` traces lend the results of calls that
    fake tensors cannot work out, or only slowly. `watches_extensions` looks for compiled code, which only a path that
    no thorough run has taken needs. Raises NeedsData if the model cannot run without data.
    """
    point = point_of(among.grid, hint)
    with needing_fakes():
        # A length of one is an ordinary case on another axis. One row has a real run of its own.
        fakes = private.Fakes(may_be_one=among.has_other_axes)
        sizes = {axis: fakes.axis(axis, size) for axis, size in point.items()}
    symbols = {shape_rules.formula(size): symbol(axis) for axis, size in sizes.items()}
    hints = {shape_rules.formula(size): point[axis] for axis, size in sizes.items()}
    most_work = program.policy.formula_work if among.has_other_axes else math.inf
    invoker = Invoker(fakes, earlier, kernels, program.policy.shortcuts, hints, most_work)
    inputs = fake_inputs(program, fakes, sizes.pop(BATCH_AXIS), sizes)
    case = Case(hint.size, lengths=tuple((axis, point[axis]) for axis in sizes))
    trace = _run_on_fakes(program, case, inputs, invoker, symbols, watches_extensions)
    exits = _exits(invoker, symbols, among)
    pins_an_axis = any(guard.is_Equality and guard.lhs in symbols and guard.rhs.is_Number for guard in fakes.guards())
    return Proof(trace, hint, among, exits, frozenset(invoker.ruled), invoker.declined, invoker.work, pins_an_axis)


def _exits(invoker: Invoker, symbols: Mapping[Any, Any], among: Points) -> tuple[Exit, ...]:
    """Test each condition that the run has relied on at every point."""
    conditions = list(dict.fromkeys(invoker.conditions()))
    failing: dict[Any, Points] = {}
    for guard, _ in conditions:
        # Any other symbol is a length that depends on the data, and so says nothing about the points.
        if guard not in failing and guard.free_symbols <= symbols.keys():
            try:
                failing[guard] = among - among.satisfying(guard, symbols)
            except NotImplementedError as error:
                raise NeedsData(str(error)) from error
    return tuple(Exit(failing[guard], call) for guard, call in conditions if failing.get(guard))


def run_concrete(program: Program, case: Case, earlier: Sequence[Trace], kernels: KernelStandIn | None) -> Trace:
    """Run at one point without allocating it. With no stand-in for them, kernels in plain Python run on the fakes."""
    with needing_fakes():
        fakes = private.Fakes()
    inputs = fake_inputs(program, fakes, case.size, dict(case.lengths))
    invoker = Invoker(fakes, earlier, kernels, program.policy.shortcuts)
    return _run_on_fakes(program, Case(case.size, lengths=case.lengths), inputs, invoker, {}, watches_extensions=True)


def fake_inputs(program: Program, fakes: private.Fakes, batch: Any, lengths: Mapping[str, Any] | None = None) -> Inputs:
    """Return the example as fake tensors with this batch size, and with these lengths if they are not its own."""
    example, placement = program.example, program.placement
    axis_layout = example.axis_layout if lengths else None

    def like(path: tree.Path, leaf: Any) -> Any:
        return fakes.like(leaf, placement.of_input(path, leaf)) if isinstance(leaf, torch.Tensor) else leaf

    if not example.can_be_symbolic or (axis_layout and not axis_layout.regular):
        real = axis_layout.make(batch, lengths) if axis_layout and lengths else example.at(batch)
        return tree.map_leaves(like, real)

    def convert(path: tree.Path, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        shape = [batch if d == example.axes.get(path) else n for d, n in enumerate(leaf.shape)]
        if axis_layout:
            for dim, span in axis_layout.spans.get(path, {}).items():
                shape[dim] = span.at(lengths or {})
        channels_last = not leaf.is_contiguous() and leaf.is_contiguous(memory_format=torch.channels_last)
        order = (0, 2, 3, 1) if channels_last else range(leaf.dim())
        return fakes.empty(shape, leaf.dtype, placement.of_input(path, leaf), shape_rules.strides_of(shape, order))

    return tree.map_leaves(convert, example.inputs)


def _run_on_fakes(
    program: Program, case: Case, fake: Inputs, invoker: Invoker, symbols: dict[Any, Any], watches_extensions: bool
) -> Trace:
    """Take one recorded step on a fake copy of the model. `symbols` has our symbol for each of torch's."""
    program.announce(case.size, case.lengths)

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if torch.nn.parameter.is_lazy(tensor) or not is_dense or tensor.is_quantized:
            raise NeedsData("it holds lazy, sparse, nested or quantised tensors")
        return invoker.fakes.like(tensor, program.placement.of_weight(tensor))

    with program.faked(substitute, fake) as (model, inputs):
        if sandbox.current_copier().names.shares_a_global and not program.is_meta:
            raise NeedsData("it shares a global with another thread, which must get no fake tensor")
        skip_updates()
        recorder = _FakeRecorder(program, model, case, invoker)
        recorder.symbols, recorder.watch_extensions, recorder.clock = symbols, watches_extensions, program.clock
        try:
            with overridden_builtins([namespace for trace in invoker.earlier for namespace in trace.namespaces]):
                take_step(model, inputs, case, recorder)
        except NeedsData as error:
            error.trace = recorder.trace()
            raise
        except OutOfMemory as error:  # fakes take none, so only a real run can tell what this means
            raise NeedsData(f"it runs out of memory ({error})") from None
    return recorder.trace()


class _FakeRecorder(Recorder):
    real = False

    def __init__(self, program: Program, model: nn.Module, case: Case, invoker: Invoker) -> None:
        super().__init__(program, model, case)
        self.model, self.invoker = model, invoker

    @contextlib.contextmanager
    def around_forward(self, inputs: Inputs) -> Iterator[None]:
        with self.invoker.fakes.active(), super().around_forward(inputs):
            yield

    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call.name == "backward":
            return stand_in_for_backward(call, self.program.model, self.model, self.invoker.fakes)
        return self.invoker(call, run, args, kwargs)

    def failed(self, error: BaseException, in_backward: bool) -> None:
        if private.is_fake_limitation(error):
            raise NeedsData(describe(error)) from error
        super().failed(error, in_backward)
