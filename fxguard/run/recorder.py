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

from ..contract.records import Call, Failure, Run, Value
from ..core import private, tree
from ..core.formula import Dim
from ..core.location import Location
from ..errors import describe
from .example import Inputs, name_of
from .locate import Locator, extension_name, profiled
from .weights import Weights

Invoke = Callable[[Call, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

_METADATA = frozenset({
    "size", "dim", "ndimension", "numel", "nelement", "stride", "is_contiguous", "is_floating_point", "is_complex",
    "__len__", "__hash__", "__set__", "element_size", "get_device", "_set_grad_enabled", "device", "storage_offset",
})  # fmt: skip
_VIEW_ATTRIBUTES = frozenset({"T", "mT", "H", "mH", "data", "real", "imag"})
_TO_PYTHON = frozenset({
    "__bool__", "item", "__int__", "__float__", "__index__", "tolist", "numpy", "__array__", "equal", "allclose",
    "is_nonzero", "__contains__", "data_ptr",
})  # fmt: skip


class NeedsData(BaseException):
    """A run on fake tensors cannot go on. Not an Exception, so that the model's own handlers let it pass."""

    run: Run | None = None  # as far as it got


class Recorder(TorchFunctionMode):
    def __init__(self, run: Run, model: nn.Module, fallback: Location | None, invoke: Invoke | None = None) -> None:
        """`invoke` makes each call in place of torch, as a run on fake tensors needs."""
        super().__init__()
        self.run, self.invoke = run, invoke
        self.locator = Locator(model, fallback)
        self.is_bad: Callable[[torch.Tensor], torch.Tensor] | None = None  # marks the calls that make such values
        self.watch_extensions = False  # see calls into compiled code, at some cost in time
        self.weights = Weights(set())  # of the model's copy
        self.keep_samples = False
        self._names = {id(t): f"parameter {n}" for n, t in model.named_parameters()}
        self._names.update({id(t): f"buffer {n}" for n, t in model.named_buffers()})
        self._values: dict[int, tuple[weakref.ref[torch.Tensor], Value]] = {}
        self._tracks_gradients = run.real
        self._counts = Counter[Any]()
        self._inside: Call | None = None
        self._failed: tuple[int, Call] | None = None
        self._top: FrameType | None = None

    def forward(self, model: Callable[..., Any], inputs: Inputs) -> Any:
        for path, leaf in tree.leaves(inputs):
            if isinstance(leaf, torch.Tensor):
                self._register(leaf, None, name_of(path))
        self._top = sys._getframe()
        try:
            with private.watching_functions(self._function), self.profiling(), self:
                output = model(*inputs[0], **inputs[1])
        finally:
            self._top = None
            self.run.namespaces = list(self.locator.namespaces.values())
        self.run.output = self.abstract(output)
        return output

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _VIEW_ATTRIBUTES:
                return func(*args, **kwargs)
        if name == "__len__":
            self.locator.here(sys._getframe(1), self._top)  # notes the caller's globals
        if name in _METADATA or self._inside is not None:
            return func(*args, **kwargs)
        return self._record(func, name, func, args, kwargs, private.is_foreign_operator(func))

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

        return self._record(cls, cls.__name__, run, args, kwargs, True, context)

    def _record(
        self, function: Any, name: str, run: Any, args: Any, kwargs: Any, kernel: bool, context: Any = ()
    ) -> Any:
        site, location = self.locator.here(sys._getframe(2), self._top)
        call = self._inside = Call(function, name, (), {}, site, location, self.run, is_kernel=kernel)
        try:
            call.args = tuple(self.abstract(a, call.inputs) for a in args)
            call.kwargs = {key: self.abstract(a, call.inputs) for key, a in kwargs.items()}
            call.by_repair = self.locator.in_repair
            call.autocast = _autocast_type(call)
            for value in call.inputs:
                value.users.append(call)
            call.occurrence = self._counts[site, name]
            self._counts[site, name] += 1
            self.run.calls.append(call)
            if name in _TO_PYTHON or call.selects:
                self.run.reads.append(call)
            if self.keep_samples and name in ("nonzero", "argwhere") and args and args[0].numel() <= 2**20:
                call.inputs[0].data = args[0].detach().clone()
            for ctx in context:
                ctx._fxguard_call = call
            if kernel and self.keep_samples and call.occurrence < 64:
                call.sample = tree.map_leaves(self._snapshot, (args, kwargs))
            result = self.invoke(call, run, args, kwargs) if self.invoke else run(*args, **kwargs)
            call.in_place = bool(args) and result is args[0]
            call.result = self.abstract(result, call.outputs, call)
            if self.is_bad:
                written = [t for t in tree.tensors(args) if kernel or self._names.get(id(t), "").startswith("buffer")]
                made = [t for t in tree.tensors((result, written)) if t.layout == torch.strided]
                call.non_finite = any(self.is_bad(t).any() for t in made if t.is_floating_point())
            return result
        except Exception as error:
            self._failed = id(error), call
            raise
        finally:
            self._inside = None

    def _snapshot(self, _: tree.Path, leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            data = leaf.detach() if self.weights.is_lent(leaf) else leaf.detach().clone()
            return data.requires_grad_(leaf.requires_grad)
        return tuple(leaf) if isinstance(leaf, torch.Size) else leaf

    def abstract(self, node: Any, found: list[Value] | None = None, source: Call | None = None) -> Any:
        """`node` with `Value`s for its tensors and `Dim`s for its symbolic numbers."""
        if isinstance(node, torch.Tensor):
            known = None if source else self._values.get(id(node))
            if known and known[0]() is node:
                value = known[1]
            else:
                value = self._register(node, source, self._names.get(id(node), "attribute"))
            if found is not None:
                found.append(value)
            return value
        if isinstance(node, torch.SymInt):
            return _length(node)
        if isinstance(node, slice):
            return slice(*(self.abstract(part, found) for part in (node.start, node.stop, node.step)))
        if isinstance(node, torch.Size):
            return tuple(map(_length, node)) if found is not None else node
        items = tree.children(node)
        return node if items is None else _rebuild(node, [(k, self.abstract(v, found, source)) for k, v in items])

    def _register(self, tensor: torch.Tensor, source: Call | None, name: str) -> Value:
        shapeless = tensor.is_nested or nn.parameter.is_lazy(tensor)
        shape = () if shapeless else tuple(map(_length, tensor.shape))
        value = Value(shape, tensor.dtype, source, "" if source else name, device=tensor.device)
        value.requires_grad = tensor.requires_grad if self._tracks_gradients else None
        if not shapeless and tensor.layout == torch.strided:
            value.strides = tuple(step if type(step) is int else None for step in tensor.stride())
        if (
            source
            and shape
            and not source.name.startswith(("index_add", "index_copy", "index_put", "index_fill", "scatter"))
        ):
            value.selected = any(v.selected and v.shape[0] == shape[0] for v in source.inputs) or (
                source in self.run.reads[-1:] and source.selects
            )
        if source and not source.in_place:
            self.run.bytes += math.prod(shape) * tensor.dtype.itemsize
        if self.keep_samples and tensor.dtype == torch.bool and self.run.real and math.prod(shape) <= 2**20:
            value.data = tensor.detach().clone()
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def failure(self, error: Exception, backward: bool) -> Failure:
        """Describe an error that ended the run."""
        frames = [(t.tb_frame, t.tb_lasti, t.tb_lineno) for t in _traceback(error)][::-1]
        site, location = self.locator.place(frames)
        call = None
        causes = {id(e) for e in (error, error.__cause__, error.__context__)}
        if backward:
            for ctx, cls in filter(None, (private.backward_context(frame) for frame, _, _ in frames)):
                last = next((c for c in reversed(self.run.calls) if c.function is cls), None)
                call = getattr(ctx, "_fxguard_call", last)
        elif self._failed and self._failed[0] in causes:
            call = self._failed[1]
        operands: list[Value] = []
        if call is not None:
            site, location, operands = call.site, call.location, call.inputs
        elif frames and not backward:
            held = [v if type(v) in (tuple, list) else [v] for v in frames[0][0].f_locals.values()]
            self.abstract([v for group in held for v in group if isinstance(v, torch.Tensor)], operands)
        message = describe(error) + " (in backward)" * backward
        return Failure("raises", message, self.run, self.run.sizes, site, location, call, operands)

    def profiling(self) -> contextlib.AbstractContextManager[None]:
        return profiled(self._profile) if self.watch_extensions else contextlib.nullcontext()

    def _profile(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and (name := extension_name(frame, function)):
            self.run.extension = name
            if not self.run.real:
                raise NeedsData(f"it calls compiled code ({name})")
            self.run.needs_data |= self._inside is None
            self.weights.before_compiled_code(list(frame.f_locals.values()))


def _autocast_type(call: Call) -> torch.dtype | None:
    device = call.inputs[0].device if call.inputs else None
    if device is None or device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return None
    return torch.get_autocast_dtype(device.type)


def _rebuild(node: Any, items: list[tuple[Any, Any]]) -> Any:
    try:
        return tree.rebuild(node, items)
    except Exception:  # a container that checks what it holds
        return tuple(value for _, value in items) if isinstance(node, (tuple, list)) else dict(items)


def _length(size: Any) -> int:
    if not isinstance(size, torch.SymInt):
        return size
    formula, hint = private.expression(size)
    if hint is None:
        raise NeedsData("a length depends on the data")
    return Dim(hint, formula) if formula.free_symbols else int(hint)


def _traceback(error: BaseException) -> Iterator[TracebackType]:
    entry = error.__traceback__
    while entry is not None:
        yield entry
        entry = entry.tb_next
