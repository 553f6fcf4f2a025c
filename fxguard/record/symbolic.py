"""Run a model on fake tensors, so that one run stands for every size that takes the same path."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..contract.records import Call, Case, Trace, Value
from ..core import private, tree
from ..core.formula import BATCH, Dim, satisfying
from ..core.tree import Inputs
from ..errors import describe
from ..grid import BATCH_AXIS, Lengths
from ..isolate import sandbox
from ..isolate.machine import OutOfMemory
from ..sizes import SizeSet
from .builtin_overrides import overridden_builtins
from .program import Program
from .recorder import NeedsData, Recorder, needing_fakes
from .row_wise import ROW_WISE, keeps_rows
from .step import take_step

#: Gives a kernel's result on fake arguments without calling it.
Boundary = Callable[[Call, private.Fakes, tuple[Any, ...], dict[str, Any]], Any]

_CUTTING = {"unbind": 1, "split": 2, "chunk": 2}  # the position of `dim`
_LOGICAL = frozenset({"any", "all", "equal", "allclose"})
_PLAIN = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


def run_symbolic(
    program: Program,
    hint: int,
    sizes: SizeSet,
    earlier: Sequence[Trace] = (),
    boundary: Boundary | None = None,
    guarded: bool = True,
) -> Trace:
    """Run with a symbolic batch that is `hint` wherever the code must choose.

    The trace is valid for those of `sizes` at which it would have chosen alike. Raises NeedsData if the model cannot
    run without data. `guarded` also watches for compiled code on a path that no real run has taken.
    """
    with needing_fakes():
        fakes = private.Fakes()
        batch = fakes.axis(BATCH_AXIS, hint)
    symbols = {private.expression(batch)[0]: BATCH}
    invoker = Invoker(fakes, earlier, boundary)
    trace = run_on_fakes(program, Case(hint), fake_inputs(program, fakes, batch), invoker, symbols, guarded)
    # Any other symbol is a length that depends on the data, and so says nothing about the sizes.
    guards = [guard.xreplace(symbols) for guard in fakes.guards() if guard.free_symbols <= symbols.keys()]
    try:
        return replace(trace, valid_for=satisfying(guards, sizes))
    except NotImplementedError as error:
        raise NeedsData(str(error)) from error


def run_concrete(
    program: Program, size: int, earlier: Sequence[Trace], boundary: Boundary | None, lengths: Lengths = ()
) -> Trace:
    """Run at one size without allocating it. With no `boundary`, kernels that are plain Python run on the fakes."""
    with needing_fakes():
        fakes = private.Fakes()
    inputs = fake_inputs(program, fakes, size, dict(lengths))
    return run_on_fakes(program, Case(size, lengths=lengths), inputs, Invoker(fakes, earlier, boundary), {})


def fake_inputs(program: Program, fakes: private.Fakes, batch: Any, lengths: Mapping[str, Any] | None = None) -> Inputs:
    """`lengths` are those of the other axes, unless they are the example's."""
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
        return fakes.empty(shape, leaf.dtype, placement.of_input(path, leaf), strides_of(shape, order))

    return tree.map_leaves(convert, example.inputs)


def strides_of(shape: Sequence[Any], order: Sequence[int]) -> list[Any]:
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def run_on_fakes(
    program: Program, case: Case, fake: Inputs, invoker: Invoker, symbols: dict[Any, Any], guarded: bool = True
) -> Trace:
    """`symbols` has ours for each of torch's."""
    program.announce(case.size, case.lengths)

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if torch.nn.parameter.is_lazy(tensor) or not is_dense or tensor.is_quantized:
            raise NeedsData("it holds lazy, sparse, nested or quantised tensors")
        return invoker.fakes.like(tensor, program.placement.of_weight(tensor))

    with program.faked(substitute, fake) as (model, inputs):
        if sandbox.current_copier().names.shares_a_global and not program.is_meta:
            raise NeedsData("it shares a global with another thread, which must get no fake tensor")
        recorder = _FakeRecorder(program, model, case, invoker)
        recorder.symbols, recorder.watch_extensions, recorder.clock = symbols, guarded, program.clock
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
        self.invoker = invoker

    @contextlib.contextmanager
    def around_forward(self, inputs: Inputs) -> Iterator[None]:
        with self.invoker.fakes.active(), super().around_forward(inputs):
            yield

    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.invoker(call, run, args, kwargs)

    def failed(self, error: BaseException, in_backward: bool) -> None:
        if private.is_fake_limitation(error):
            raise NeedsData(describe(error)) from error
        super().failed(error, in_backward)


class Invoker:
    """Makes the calls of a fake run, and skips those whose result is already known."""

    def __init__(self, fakes: private.Fakes, earlier: Sequence[Trace], boundary: Boundary | None) -> None:
        self.fakes, self.earlier, self.boundary = fakes, earlier, boundary
        self.real = [trace for trace in earlier if trace.real and not trace.error]
        self.template = next((trace for trace in earlier if trace.size > 1 and not trace.error), None)
        self.known: dict[Any, Any] = {}

    def __call__(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if call.is_kernel:
            if self.boundary is not None:
                return self.boundary(call, self.fakes, args, kwargs)
            if private.is_foreign_operator(call.function):
                raise NeedsData(f"it calls compiled code ({call.name})")
            return run(*args, **kwargs)
        if call.selects or call.name in ("data_ptr", "numpy", "__array__", "__dlpack__"):
            raise NeedsData(f"it reads its data ({call.name} at {call.location})")
        if call.name == "backward":
            raise NeedsData(f"it runs a backward of its own (at {call.location})")
        if call.name == "__deepcopy__":  # it would copy the fake mode too, and corrupt the heap
            return args[0].clone()
        if call.name in ("__bool__", "equal", "allclose") and (answer := self.replay(call)) is not None:
            return answer
        if (result := self.shortcut(call, args, kwargs)) is not None:
            return result
        if call.name in _CUTTING and (pieces := self.pieces(call, args)) is not None:
            return pieces
        run = functools.partial(self.on_any_device, run)
        key = _signature((args, tuple(kwargs.items())))
        changes_input = call.name.endswith("_") and not call.name.endswith("__")
        if key is None or not call.inputs or changes_input:
            return run(*args, **kwargs)
        key = call.function, key  # deep models repeat the same few calls, whose guards are already in place
        if key in self.known:
            return args[0] if self.known[key] is None else tree.map_tensors(self.fakes.alias, self.known[key])
        result = run(*args, **kwargs)
        if _can_be_reused(result):
            self.known[key] = None if args and result is args[0] else tree.map_tensors(self.fakes.alias, result)
        return result

    def on_any_device(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Some ops, such as `grid_sample`, have no fake form on CUDA. That for the CPU gives the same shapes."""
        try:
            return run(*args, **kwargs)
        except Exception as error:
            gpus = [tensor.device for tensor in tree.tensors((args, kwargs)) if tensor.is_cuda]
            if not gpus or not private.lacks_fake_form(error):
                raise
        args, kwargs = tree.map_tensors(lambda t: self.fakes.like(t, "cpu"), (args, kwargs))
        return tree.map_tensors(lambda t: self.fakes.like(t, gpus[0]), run(*args, **kwargs))

    def shortcut(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The call's result by a quicker way than torch's, or None."""
        return self.as_in_real_run(call, args) if call.name in ROW_WISE else None

    def as_in_real_run(self, call: Call, args: tuple[Any, ...]) -> Any:
        """What the same call returned in an earlier run, with this run's first axis.

        This saves torch's symbolic arithmetic, and a convolution's guard at 16 rows, where it picks another kernel.
        """
        x, twin = call.argument(0, ""), self.template.by_key.get(call.key) if self.template else None
        if not isinstance(x, Value) or not x.rank or twin is None or not _same_constants(call, twin):
            return None
        rows, result = x.shape[0], twin.result
        if not isinstance(rows, Dim) or not _is_multiple(rows.formula):
            return None
        with_rows = set()
        for value, old in zip(call.inputs, twin.inputs, strict=True):
            has_rows = value.rank == x.rank and getattr(value.shape[0], "formula", None) == rows.formula
            start = 1 if has_rows else 0
            if (_fixed(value)[start:], value.dtype, value.strides) != (old.shape[start:], old.dtype, old.strides):
                return None
            if has_rows:
                with_rows.add(old)
        if not keeps_rows(twin, with_rows.__contains__):
            return None
        if twin.in_place:
            return args[0]
        key = rows.formula, result.shape, result.strides, result.dtype
        if key not in self.known:
            shape = (args[0].shape[0], *result.shape[1:])
            self.known[key] = self.fakes.empty(shape, result.dtype, args[0].device, result.strides)
        return self.fakes.alias(self.known[key])

    def pieces(self, call: Call, args: tuple[Any, ...]) -> tuple[torch.Tensor, ...] | None:
        """Cut a fixed axis, such as time, with one piece of each length. torch takes 30 ms for each of its own."""
        twin = self.template.by_key.get(call.key) if self.template else None
        dim = call.argument(_CUTTING[call.name], "dim", 0)
        if twin is None or not args or len(call.inputs) > 1 or type(dim) is not int or not _same_constants(call, twin):
            return None
        x, then = call.inputs[0], twin.inputs[0]
        if x.rank != then.rank or not twin.outputs or _fixed(x)[dim] != then.shape[dim]:
            return None
        if not private.is_plain_fake(args[0]):  # as inside `vmap`
            return None
        if call.name == "unbind":
            piece = args[0].select(dim, 0)
            return tuple(self.fakes.alias(piece) for _ in twin.outputs)
        lengths = [value.shape[dim] for value in twin.outputs]
        by_length = {length: args[0].narrow(dim, 0, length) for length in set(lengths)}
        return tuple(self.fakes.alias(by_length[length]) for length in lengths)

    def replay(self, call: Call) -> bool | None:
        """The answer that every real run gave to a question such as `x.isnan().any()`.

        Where the size could change it, the call is sensitive, and is asked again on real values.
        """
        source = call if call.name in _LOGICAL else call.inputs[0].source
        if source is None or source.name not in _LOGICAL:
            return None
        answers = {twin.result if (twin := run.by_key.get(call.key)) else None for run in self.real}
        return answers.pop() if len(answers) == 1 else None


def _can_be_reused(result: Any) -> bool:
    """Whether this is a tensor, or a tuple of them and of None as attention returns, with no more to it than shapes."""
    parts = [part for part in result if part is not None] if type(result) is tuple else [result]
    return all(
        isinstance(part, torch.Tensor) and private.is_plain_fake(part) and not part.requires_grad for part in parts
    )


def _fixed(value: Value) -> tuple[int | None, ...]:
    return tuple(None if isinstance(n, Dim) else n for n in value.shape)


def _is_multiple(formula: Any) -> bool:
    parts = formula.args if formula.is_Mul else [formula]
    return all(part.is_Symbol or (part.is_Integer and part > 0) for part in parts)


def _same_constants(call: Call, twin: Call) -> bool:
    """Whether the arguments other than tensors are equal. A length that follows the batch equals nothing."""

    def same(a: Any, b: Any) -> bool:
        if isinstance(a, Value) or isinstance(b, Value):
            return type(a) is type(b)
        return not isinstance(a, Dim) and tree.same(a, b)

    mine, theirs = (dict(tree.leaves((c.args, c.kwargs))) for c in (call, twin))
    return list(mine) == list(theirs) and all(map(same, mine.values(), theirs.values()))


def _signature(node: Any) -> Any:
    """All that a call's result can depend on, hashable; None if that is unknown."""
    if isinstance(node, torch.Tensor):
        if not private.is_plain_fake(node):
            return None
        return tuple(map(_signature, (*node.shape, *node.stride()))), node.dtype, node.device, node.requires_grad
    if isinstance(node, torch.SymInt):
        return private.expression(node)[0]
    if isinstance(node, _PLAIN):
        return type(node), node
    if isinstance(node, (tuple, list, slice)):
        parts = tuple(map(_signature, (node.start, node.stop, node.step) if isinstance(node, slice) else node))
        return None if None in parts else (type(node), parts)
    return None
