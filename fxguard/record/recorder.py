"""Watch a model run, on real or fake tensors, and write down its calls."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from types import FrameType, TracebackType
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..contract.records import Call, CallKey, Case, Kind, Role, Symptom, Trace, Value
from ..core import contents, ops, private, tree
from ..core.clock import Clock
from ..core.formula import Dim
from ..core.tree import Inputs
from ..errors import PatchError, describe
from ..isolate import guesses, machine
from ..isolate.draws import Stream
from ..isolate.weights import Weights
from . import finite
from .locate import Locator, extension_name, profiled, repair_to_blame
from .program import Program
from .step import Watcher


class NeedsData(BaseException):
    """A run on fake tensors cannot go on. Not an Exception, so that the model's own handlers let it pass."""

    trace: Trace | None = None  # as far as it got


@contextlib.contextmanager
def needing_fakes() -> Iterator[None]:
    """Turn a torch whose fake tensors cannot be used into NeedsData, since only real runs can then tell."""
    try:
        yield
    except private.Unavailable as error:
        raise NeedsData(str(error)) from None


def named(function: Any) -> tuple[str, bool]:
    """Return the name of what a function mode is shown, and whether it counts as a call. A look at a shape does not."""
    name = getattr(function, "__name__", "")
    if name != "__get__":
        return name, name not in ops.METADATA
    attribute = getattr(function.__self__, "__name__", "")
    return attribute, attribute in ops.VIEW_ATTRIBUTES


class Recorder(TorchFunctionMode, Watcher):
    """Records a forward. A subclass may add a backward, or make the calls in another way."""

    real = True

    def __init__(self, program: Program, model: nn.Module, case: Case) -> None:
        super().__init__()
        self.case, self.training, self.policy = case, program.training, program.policy
        self.has_repairs = bool(program.plan)
        self.program = program
        self.locator = Locator(model, program.origin)
        self.is_bad: Callable[[torch.Tensor], torch.Tensor] | None = None  # marks the calls that make such values
        self.watch_extensions = False  # see calls into compiled code, at some cost in time
        self.samples: dict[CallKey, Inputs] | None = None  # if set, masks are kept too
        self.weights = Weights(set())  # of the model's copy
        self.symbols: dict[Any, Any] = {}  # our symbol for each of torch's
        self.clock: Clock | None = None  # if set, it may end a long run
        # What goes into the trace.
        self.calls: list[Call] = []
        self.reads: list[Call] = []
        self.output: Any = None
        self.results: dict[tree.Path, Value] = {}
        self.error: Symptom | None = None
        self.extension: str | None = None
        self.streams: frozenset[Stream] = frozenset()
        self.needs_data = self.skipped_backward = self.read_a_size = False
        self.bytes = self._weight_bytes = 0

        self._origins = {id(t): (Role.PARAMETER, name) for name, t in model.named_parameters()}
        self._origins.update({id(t): (Role.BUFFER, name) for name, t in model.named_buffers()})
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._formulas: dict[Any, Any] = {}
        self._tracks_gradients = self.real
        self._counts = Counter[Any]()
        self._inside: Call | None = None
        self._failed: tuple[int, Call] | None = None

    def trace(self, **fields: Any) -> Trace:
        cost = self.policy.fake_cost(len(self.calls))
        if self.real:
            cost = self.policy.cost(len(self.calls), self.bytes + self._weight_bytes, backward=self.training)
        return Trace(
            self.case, self.training, self.real, tuple(self.calls), tuple(self.reads), self.output, self.results,
            self.error, extension=self.extension, needs_data=self.needs_data,
            namespaces=list(self.locator.namespaces.values()),
            thorough=self.samples is not None, streams=self.streams,
            skipped_backward=self.skipped_backward, read_a_size=self.read_a_size, bytes=self.bytes, cost=cost,
            **fields,
        )  # fmt: skip

    @contextlib.contextmanager
    def around_forward(self, inputs: Inputs) -> Iterator[None]:
        with machine.own_code():
            for path, leaf in tree.leaves(inputs):
                if isinstance(leaf, torch.Tensor):
                    self._register(leaf, None, (Role.INPUT, tree.spell(str(path[1]), path[2:])))
        with private.watching_functions(self._function), self.profiling(), self:
            yield

    def after_forward(self, output: Any) -> None:
        with machine.own_code():
            self.output = self.abstract(output)
            self.results = self.abstract(contents.results(output))

    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make a call. An error that does not come out of `run` is taken to be fxguard's own."""
        return run(*args, **kwargs)

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, is_call = named(func)
        if name in ops.READING_A_SIZE:
            self.locator.note_namespace(sys._getframe())
        if self._inside is not None:
            return func(*args, **kwargs)
        if is_call:
            return self._record(func, name, func, args, kwargs)
        if name not in ops.SAME_AT_EVERY_SIZE and not (args and isinstance(args[0], nn.Parameter)):
            self.read_a_size = True
        return func(*args, **kwargs)

    def _function(self, cls: type, forward: Any, context: tuple[Any, ...], args: tuple[Any, ...], kwargs: Any) -> Any:
        # A Function that is handed code to run, as a checkpoint is, is no kernel: look inside it.
        if self._inside is not None or any(map(callable, args)) or cls.__module__.startswith("torch."):
            outer, self._tracks_gradients = self._tracks_gradients, False  # autograd is off in here, for now
            try:
                return forward(*context, *args, **kwargs)
            finally:
                self._tracks_gradients = outer

        def run(*args: Any, **kwargs: Any) -> Any:
            return forward(*context, *args, **kwargs)

        return self._record(cls, cls.__name__, run, args, kwargs, context)

    def _record(self, function: Any, name: str, run: Any, args: Any, kwargs: Any, context: Any = None) -> Any:
        """Make one call, and record it. `context` is given for an autograd Function."""
        passed_on = None

        def run_for_the_model(*args: Any, **kwargs: Any) -> Any:
            nonlocal passed_on
            try:
                return run(*args, **kwargs)
            except Exception as error:
                passed_on = id(error)
                raise

        try:
            call = self._begin(function, name, args, kwargs, context)
            result = self.invoke(call, run_for_the_model, args, kwargs)
            self._end(call, args, result)
            return result
        except Exception as error:
            if id(error) == passed_on:
                self._failed = id(error), call
                raise
            if not self.real and private.is_fake_limitation(error):
                raise NeedsData(describe(error)) from error
            raise machine.own_error(error) from error
        finally:
            self._inside = None

    def _begin(self, function: Any, name: str, args: Any, kwargs: Any, context: Any) -> Call:
        if self.clock and len(self.calls) > self.policy.calls_before_clock:
            self.clock.require()
        site, location = self.locator.here(sys._getframe(3))
        call = self._inside = Call(function, name, (), {}, site, location)
        call.is_kernel = context is not None or private.is_foreign_operator(function)
        call.by_repair = self.locator.in_repair
        call.args = self.abstract(tuple(args), call.inputs)
        call.kwargs = {key: self.abstract(a, call.inputs) for key, a in kwargs.items()}
        call.autocast = _autocast_type(call)
        call.occurrence = self._counts[site, name]
        self._counts[site, name] += 1
        self.calls.append(call)
        for value in call.inputs:
            value.users.append(call)
            if value.role is Role.PARAMETER:
                self._weight_bytes += _bytes(value)
        if name in ops.TO_PYTHON or call.selects:
            self.reads.append(call)
        if name in ("nonzero", "argwhere") and args:  # they take any tensor as a mask
            self._keep_mask(call.inputs[0], args[0])
        for ctx in context or ():
            ctx.fxguard_call = call
        if call.is_kernel and self.samples is not None and call.occurrence < self.policy.sampled_kernel_calls:
            self.samples[call.key] = tree.map_leaves(self._snapshot, (args, kwargs))
        return call

    def _end(self, call: Call, args: Any, result: Any) -> None:
        call.in_place = bool(args) and result is args[0]
        call.result = self.abstract(result, call.outputs, call)
        if self.is_bad:
            written = [t for t in tree.tensors(args) if call.is_kernel or self._origin(t)[0] is Role.BUFFER]
            made = filter(finite.can_be_non_finite, tree.tensors((result, written)))
            call.non_finite = any(self.is_bad(t).any() for t in made)

    def _origin(self, tensor: torch.Tensor) -> tuple[Role, str]:
        return self._origins.get(id(tensor), (Role.ATTRIBUTE, ""))

    def _keep_mask(self, value: Value, tensor: torch.Tensor) -> None:
        if self.samples is not None and math.prod(value.shape) <= self.policy.kept_mask_elements:
            value.data = tensor.detach().clone()

    def _snapshot(self, _: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            data = leaf.detach() if self.weights.is_lent(leaf) else leaf.detach().clone()
            return data.requires_grad_(leaf.requires_grad)
        return tuple(leaf) if isinstance(leaf, torch.Size) else leaf

    def abstract(self, node: Any, found: list[Value] | None = None, source: Call | None = None) -> Any:
        """Return `node` with `Value`s for its tensors and `Dim`s for its symbolic numbers."""

        def convert(leaf: Any) -> Any:
            if isinstance(leaf, torch.SymInt):
                return self._length(leaf)
            if isinstance(leaf, torch.Size):
                return leaf if found is None else tuple(map(self._length, leaf))
            known = None if source else self._values.get(id(leaf))
            if known and known[0]() is leaf:
                value = known[1]
            else:
                value = self._register(leaf, source, (Role.RESULT, "") if source else self._origin(leaf))
            if found is not None:
                found.append(value)
            return value

        return tree.substitute(node, (torch.Tensor, torch.SymInt, torch.Size), convert)

    def _length(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt):
            return size
        formula, hint = private.expression(size)
        if hint is None:
            raise NeedsData("a length depends on the data")
        if formula not in self._formulas:
            self._formulas[formula] = formula.xreplace(self.symbols)
        return Dim(hint, self._formulas[formula]) if formula.free_symbols else int(hint)

    def _register(self, tensor: torch.Tensor, source: Call | None, origin: tuple[Role, str]) -> Value:
        with private.unwatched(tensor):
            shapeless = tensor.is_nested or nn.parameter.is_lazy(tensor)
            shape = () if shapeless else tuple(map(self._length, tensor.shape))
            value = Value(shape, tensor.dtype, source, *origin, device=tensor.device)
            value.requires_grad = tensor.requires_grad if self._tracks_gradients else None
            if not shapeless and tensor.layout == torch.strided:
                value.strides = tuple([step if type(step) is int else None for step in tensor.stride()])
        if source and shape and ops.plain_name(source.name) not in ops.WRITING_ROWS:
            is_selection = source in self.reads[-1:] and source.selects
            value.selected = is_selection or any(v.selected and v.shape[0] == shape[0] for v in source.inputs)
        if source and not source.in_place:
            self.bytes += _bytes(value)
        if value.dtype == torch.bool:
            self._keep_mask(value, tensor)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def failed(self, error: BaseException, in_backward: bool) -> None:
        if isinstance(error, PatchError) and self.has_repairs:  # one of ours does not fit where it was put
            raise machine.own_error(error) from error
        frames = [(t.tb_frame, t.tb_lasti, t.tb_lineno) for t in _traceback(error)][::-1]
        site, location = self.locator.place(frames)
        call = None
        if in_backward:
            for ctx, cls in filter(None, (private.backward_context(frame) for frame, _, _ in frames)):
                last = next((c for c in reversed(self.calls) if c.function is cls), None)
                call = getattr(ctx, "fxguard_call", last)
        elif self._failed and self._failed[0] in map(id, (error, error.__cause__, error.__context__)):
            call = self._failed[1]
        operands: list[Value] = []
        if call is not None:
            site, location, operands = call.site, call.location, call.inputs
        elif in_backward and location == self.locator.fallback:  # autograd has no frame of the model's
            location = self.program.location()
        elif frames and not in_backward:
            held = [v if type(v) in (tuple, list) else [v] for v in frames[0][0].f_locals.values()]
            self.abstract([v for group in held for v in group if isinstance(v, torch.Tensor)], operands)
        machine.raise_if_machines(error, site.module, location)
        message = f"{describe(error)} (in backward)" if in_backward else describe(error)
        guesses.require_none(message, is_torchs_error=call is not None, has_read_values=bool(self.reads))
        repair = repair_to_blame(frames)
        self.error = Symptom(Kind.RAISES, message, site, location, call, operands, type(error), in_backward, repair)

    def profiling(self) -> contextlib.AbstractContextManager[None]:
        return profiled(self._profile) if self.watch_extensions else contextlib.nullcontext()

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        try:  # `own_code` would be too slow here
            if event == "c_call" and (name := extension_name(frame, function)):
                self.extension = name
                if not self.real:
                    raise NeedsData(f"it calls compiled code ({name})")
                self.needs_data |= self._inside is None
                self.weights.before_compiled_code(list(frame.f_locals.values()))
        except Exception as error:
            raise machine.own_error(error) from error


def _bytes(value: Value) -> int:
    return math.prod(value.shape) * value.dtype.itemsize


def _autocast_type(call: Call) -> torch.dtype | None:
    device = call.inputs[0].device if call.inputs else None
    if device is None or device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def _traceback(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next
