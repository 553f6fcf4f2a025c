"""Fake tensors, which have a shape and no data, and their symbolic sizes."""

from __future__ import annotations

import contextlib
import functools
import logging
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .features import Feature
from .operators import is_foreign_operator
from .tensors import unseen

_FAKE_TENSOR, _SHAPES = "torch._subclasses.fake_tensor", "torch.fx.experimental.symbolic_shapes"
#: These log each failure on fake tensors, which we expect and report.
_LOGGING_FAILURES = (_FAKE_TENSOR, _SHAPES, "torch.fx.experimental.recording")
_local = threading.local()


def _shapes_are_followed() -> bool:
    fakes = Fakes()
    x = fakes.like(torch.empty(3, 2, device="cpu"), "cpu")
    with fakes.active():
        return is_plain_fake(x) and fakes.alias(x.flatten()).shape == (6,)


FAKE_TENSORS = Feature(
    "fxguard cannot run a model on fake tensors, so sizes that it does not run are inferred or undecided",
    _shapes_are_followed,
    Tensor=f"{_FAKE_TENSOR}:FakeTensor",
    Mode=f"{_FAKE_TENSOR}:FakeTensorMode",
    in_kernel=f"{_FAKE_TENSOR}:in_kernel_invocation_manager",
    ReadsData=f"{_FAKE_TENSOR}:DataDependentOutputException",
    ShapeFollowsData=f"{_FAKE_TENSOR}:DynamicOutputShapeException",
    NoFakeForm=f"{_FAKE_TENSOR}:UnsupportedOperatorException",
    Unsupported=f"{_FAKE_TENSOR}:UnsupportedFakeTensorException",
    GuardsOnData=f"{_SHAPES}:GuardOnDataDependentSymNode",
    ShapeEnv=f"{_SHAPES}:ShapeEnv",
    python_dispatcher="torch._dispatch.python:enable_python_dispatcher",
    no_dispatch="torch._C:_DisableTorchDispatch",
)


def _a_branch_leaves_a_guard() -> bool:
    """A proof rests on this: a torch that kept its guards elsewhere would make every path look like the only one."""
    fakes = Fakes()
    rows = fakes.axis("rows", 4)
    symbol, hint = expression(rows)
    is_small = bool(rows < 7)
    holds = [all(guard.subs(symbol, size) for guard in fakes.guards()) for size in (6, 7)]
    return is_small and hint == 4 and holds == [True, False] and axis_names(rows) == {symbol: "rows"}


SYMBOLIC_SIZES = Feature(
    "fxguard cannot run a model with a symbolic size, so sizes that it does not run are inferred or undecided",
    _a_branch_leaves_a_guard,
    Source="torch._dynamo.source:ConstantSource",
    Dynamic=f"{_SHAPES}:DimDynamic.DYNAMIC",
)


class Fakes:
    """Makes the fake tensors of one run. Their sizes may depend on symbols, one for each axis."""

    def __init__(self, may_be_one: bool = False) -> None:
        """Unless a symbol `may_be_one`, it is taken to be at least 2 with no guard. Raises Unavailable."""
        FAKE_TENSORS.require()
        self._torch = FAKE_TENSORS.names
        self._env = self._torch.ShapeEnv(
            duck_shape=False, specialize_zero_one=not may_be_one, should_record_events=False
        )
        self._mode = _fake_mode()(shape_env=self._env, allow_non_fake_inputs=True, allow_fallback_kernels=False)

    def axis(self, name: str, hint: int) -> torch.SymInt:
        """A new symbol, which is `hint` wherever the code must choose. Raises Unavailable."""
        SYMBOLIC_SIZES.require()
        self._mode.cache_enabled = False  # an entry costs more than its call, and no later run has the same symbols
        source = SYMBOLIC_SIZES.names.Source(name)
        symbol = self._env.create_symbol(hint, source, SYMBOLIC_SIZES.names.Dynamic)
        size: Any = self._env.create_symintnode(symbol, hint=hint, source=source)
        return size

    def guards(self) -> list[Any]:
        """The conditions on the symbols that the run has relied on, as sympy expressions."""
        asserted = [a.expr for group in self._env.deferred_runtime_asserts.values() for a in group]
        return [guard.expr for guard in self._env.guards] + asserted

    def empty(self, shape: Sequence[Any], dtype: torch.dtype, device: Any, strides: Any = None) -> torch.Tensor:
        with self._torch.no_dispatch(), unseen():
            if strides is None:
                meta = torch.empty(shape, dtype=dtype, device="meta")
            else:
                meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return self._torch.Tensor(self._mode, meta, torch.device(device))

    def alias(self, fake: Any) -> torch.Tensor:
        """Another tensor with the same shape, strides and type, made without any symbolic arithmetic."""
        with self._torch.no_dispatch(), unseen():
            with self._torch.in_kernel(fake.fake_mode):
                meta = torch.Tensor._make_subclass(torch.Tensor, fake)
            return self._torch.Tensor(self._mode, meta, fake.fake_device)

    def like(self, tensor: torch.Tensor, device: Any) -> torch.Tensor:
        fake = self.empty(tensor.shape, tensor.dtype, device, tensor.stride())
        if isinstance(tensor, nn.Parameter):
            fake._is_param = True
        return fake

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        silenced = {log: log.disabled for log in map(logging.getLogger, _LOGGING_FAILURES)}
        outer, _local.fake = faking(), True
        try:
            for log in silenced:
                log.disabled = True
            # Without the Python dispatcher, ops such as bilinear upsampling pin the batch size.
            with self._mode, self._torch.python_dispatcher():
                yield
        finally:
            _local.fake = outer
            for log, was_disabled in silenced.items():
                log.disabled = was_disabled


@functools.cache
def _fake_mode() -> Any:
    class Unprofiled(FAKE_TENSORS.names.Mode):  # type: ignore[name-defined,misc]
        """A run's profiler looks for the model's calls to compiled code. Here it would only slow torch and sympy."""

        def dispatch(self, func: Any, *args: Any, **kwargs: Any) -> Any:
            profiler = sys.getprofile()
            if not callable(profiler) or is_foreign_operator(func):
                return super().dispatch(func, *args, **kwargs)
            sys.setprofile(None)
            try:
                return super().dispatch(func, *args, **kwargs)
            finally:
                sys.setprofile(profiler)

    return Unprofiled


def is_plain_fake(tensor: torch.Tensor) -> bool:
    """Whether this is a fake tensor whose value torch is not tracking as a constant."""
    return getattr(tensor, "constant", tensor) is None and tensor.layout == torch.strided


def faking() -> bool:
    """Whether fxguard is running this thread's model on fake tensors."""
    return getattr(_local, "fake", False)


def lacks_fake_form(error: BaseException) -> bool:
    """For an error in a run on fake tensors."""
    return isinstance(error, FAKE_TENSORS.names.NoFakeForm)


def is_fake_limitation(error: BaseException) -> bool:
    """Whether an error in a run on fake tensors says what those cannot do, rather than that the model is wrong."""
    names = FAKE_TENSORS.names
    kinds = (names.ReadsData, names.ShapeFollowsData, names.NoFakeForm, names.Unsupported, names.GuardsOnData)
    return isinstance(error, kinds) or any(word in str(error) for word in ("FakeTensor", "SymInt", "symbolic sizes"))


def fake_limitation(reason: str) -> Exception:
    """An error that `is_fake_limitation` takes for one."""
    return FAKE_TENSORS.names.Unsupported(reason)


def expression(size: torch.SymInt | torch.SymFloat) -> tuple[Any, Any]:
    """A symbolic size as a sympy expression, and its value in this run."""
    return size.node._expr, size.node.hint


def axis_names(size: torch.SymInt | torch.SymFloat) -> dict[Any, str]:
    """For each symbol that `Fakes.axis` has made in the run that this size is from, the name that it was given."""
    env: Any = size.node.shape_env
    return {symbol: sources[0].source_name for symbol, sources in env.var_to_sources.items() if sources}
