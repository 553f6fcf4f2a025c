"""Make the sensitive calls of a symbolic run for real, at any size, without the rest of the model.

A replay holds them and the calls between them and the samples' own values. Those values are taken from one real run,
and repeated to fill a batch. It runs on the CPU, where an index past a table's end does no harm.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..contract.cover import Cover
from ..contract.listener import Listener
from ..contract.records import Call, CallKey, Kind, Role, Value
from ..core import private, tree
from ..core.formula import Dim, by_symbol, evaluate
from ..core.policy import Policy
from ..errors import describe
from ..grid import Point
from ..isolate import machine, settings
from . import finite
from .value_sensitive import Sensitivity

_NOISE = 0.05  # on a repeated row, relative to its values


class ReplayFailure(NamedTuple):
    """What went wrong in a replay. With no `kind`, the model would take another path."""

    call: Call
    kind: Kind | None
    message: str = ""
    error_type: type[BaseException] | None = None


class Replay(Listener):
    """Must listen to a real run before it can be replayed."""

    def __init__(self, cover: Cover, sensitivity: Sensitivity) -> None:
        self.sensitivity, self.sensitive = sensitivity, set(sensitivity.sensitive)
        reaching = cover.reached_from(self.sensitive, backwards=True)[::-1]
        self.calls = [call for call in reaching if call in sensitivity.following or call in self.sensitive]
        self.given: dict[Value, Tensor] = {}
        self._wanted: dict[CallKey, dict[int, Value]] = {}  # by their positions among a call's inputs
        self._shared: set[Value] = set()  # given values that enter a statistic, where equal rows would be unfair
        self._usual: set[Call] = set()  # those that are not finite where the model works
        known: set[Value] = set()
        for call in self.calls:
            for position, value in enumerate(call.inputs):
                if value not in known:
                    self._wanted.setdefault(call.key, {})[position] = value
                    known.add(value)
                if call in sensitivity.following:
                    self._shared.add(value)
            known.update(call.outputs)
        self._needed = [value for wanted in self._wanted.values() for value in wanted.values()]

    def before(self, call: Call, inputs: list[Tensor]) -> None:
        for position, value in self._wanted.get(call.key, {}).items():
            tensor = inputs[position] if position < len(inputs) else None
            if tensor is not None and tensor.dim() == value.rank and tensor.layout == torch.strided:
                self.given[value] = tensor.detach().to("cpu", copy=True)

    def is_faithful(self, point: Point | None) -> bool:
        """Whether it has all its values, and works at a point where the model is known to."""
        if len(self.given) < len(self._needed):
            return False
        while point and (failure := self.replay(point)):
            if failure.kind is not Kind.NON_FINITE:
                return False
            self._usual.add(failure.call)
        return True

    @property
    def values(self) -> list[Value]:
        return [*self._needed, *(value for call in self.calls for value in call.outputs)]

    def cost_at(self, point: Point, policy: Policy) -> float:
        made = sum(math.prod(_at(n, point) for n in value.shape) * value.dtype.itemsize for value in self.values)
        return len(self.calls) / policy.unrecorded_calls + made / policy.bytes_per_call

    def replay(self, point: Point) -> ReplayFailure | None:
        settings.seed()
        tensors = {value: self._filled(value, point) for value in self._needed}

        def real(leaf: Any) -> Any:
            if isinstance(leaf, Value):
                return tensors[leaf]
            return torch.device("cpu") if isinstance(leaf, torch.device) else _at(leaf, point)

        for call in self.calls:
            args, kwargs = tree.substitute((call.args, call.kwargs), (Value, Dim, torch.SymFloat, torch.device), real)
            try:
                result = _make(call, args, kwargs)
            except Exception as error:
                machine.raise_if_machines(error)
                return ReplayFailure(call, Kind.RAISES, describe(error), type(error))
            made = tree.tensors(result)
            if len(made) != len(call.outputs) or (isinstance(call.result, bool) and result != call.result):
                return ReplayFailure(call, None)
            tensors.update(zip(call.outputs, made, strict=True))
            is_watched = call in self.sensitive and call not in self._usual
            if is_watched and not all(map(finite.is_finite, made)):
                return ReplayFailure(call, Kind.NON_FINITE, f"{call.name}() gives a value that is not finite")
        return None

    def _filled(self, value: Value, point: Point) -> Tensor:
        original = tensor = self.given[value]
        for axis, length in enumerate(value.shape):
            rows = tensor.shape[axis]
            if isinstance(length, Dim) and rows:
                tensor = tensor.index_select(axis, torch.arange(_at(length, point), device="cpu") % rows)
                if value in self._shared and tensor.shape[axis] > rows:
                    _disturb(tensor.narrow(axis, rows, tensor.shape[axis] - rows), original)
        return tensor.clone() if tensor is original and value.role is not Role.PARAMETER else tensor


def _disturb(repeats: Tensor, original: Tensor) -> None:
    """Make repeated rows differ, within the range of the original. Whole numbers may be labels, and stay."""
    if original.is_floating_point() and original.numel():
        moved = (repeats * (1 + _NOISE * torch.randn_like(repeats))).clamp(original.min(), original.max())
        repeats.copy_(torch.where(repeats == repeats.round(), repeats, moved))


def _make(call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if call.name == "cuda" or (call.name == "to" and any(isinstance(a, str) for a in args)):
        return args[0].to(call.outputs[0].dtype)
    if "device" in kwargs:
        kwargs = {**kwargs, "device": "cpu"}
    function = getattr(call.function, "apply", call.function)  # an autograd Function is recorded by its class
    with torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", call.autocast, call.autocast is not None):
        return function(*args, **kwargs)


def _at(number: Any, point: Point) -> Any:
    if isinstance(number, Dim):
        return int(evaluate(number.formula, by_symbol(point)))
    if isinstance(number, torch.SymFloat):
        formula = private.expression(number)[0]
        return float(evaluate(formula, {theirs: point[name] for theirs, name in private.axis_names(number).items()}))
    return number
