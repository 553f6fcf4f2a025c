"""The one table of shapes: what the commonest layers make of lengths that follow the axes, and what they need of them.

torch's own fake kernels take tens of milliseconds for such a call, and add guards for each choice of kernel. A rule
here is used only where a real run has made the same call with the same fixed lengths, so it checks nothing else. Each
layer here is also known to be harmless at a length of one, unless its rule says otherwise.

Symbolic runs apply the rules to fake tensors. `row_wise.py` applies them to the recorded values of a real run.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F

from ..contract.records import Call, Value
from ..core import ops, private
from ..core.shortcuts import Declined

Length = Any  # an int, a SymInt or a sympy expression

_VARYING_CHANNELS = Declined("its channels follow an axis")


class ResultShape(NamedTuple):
    shape: Sequence[Length]
    needs: Sequence[Any] = ()  # the call raises unless each of these formulas holds
    assumes: Sequence[Any] = ()  # the shape is right only where each of these does


class Arguments:
    """A call's arguments, in which each tensor is anything that has a `shape`."""

    def __init__(self, call: Call, args: Sequence[Any], kwargs: Mapping[str, Any], usual: Sequence[int]) -> None:
        self.call, self.args, self.kwargs = call, args, kwargs
        self.usual = usual  # the shape of the result in the real run

    def get(self, parameter: str, default: Any = None) -> Any:
        return ops.argument(self.call.name, parameter, self.args, self.kwargs, default)

    @property
    def shape(self) -> list[Length]:
        """The shape of the input."""
        return list((self.args[0] if self.args else self.kwargs["input"]).shape)

    @property
    def has_fixed_channels(self) -> bool:
        return len(self.shape) > 1 and isinstance(self.shape[1], int)

    def for_each_axis(self, parameter: str, default: Any = None) -> list[Any]:
        """Return an argument that has one number for all spatial axes, or one for each, as one for each."""
        value, count = self.get(parameter, default), len(self.shape) - 2
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        return values * count if len(values) == 1 else values


def apply(given: Arguments) -> ResultShape | Declined:
    """Return the shape of a call's result, with the conditions under which it has that shape."""
    if given.call.name not in RULES:
        return Declined("it has no shape rule")
    if "out" in given.kwargs:
        return Declined("it writes to a tensor that it is given")
    return RULES[given.call.name](given)


def weights_of(call: Call) -> list[Value]:
    """Return the operands of a call that a rule takes to have the same shape at every point."""
    return [] if call.name in (*ops.ARITHMETIC, "cat") else call.inputs[1:]


def formula(length: Length) -> Any:
    """Return a length as a sympy expression."""
    if isinstance(length, torch.SymInt):
        return private.expression(length)[0]
    return sympy.Integer(length) if isinstance(length, int) else length


def hint(length: Length) -> int:
    """Return what a fake tensor's length is in this run."""
    return int(private.expression(length)[1]) if isinstance(length, torch.SymInt) else length


def strides_of(shape: Sequence[Length], order: Sequence[int]) -> list[Length]:
    """Return the strides of a dense tensor whose axes lie in memory in this order, outermost first."""
    strides, step = [1] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * shape[axis]
    return strides


def has_rows_outermost(value: Value) -> bool:
    """Whether a real tensor has several rows that lie one after another, so that its strides suit any number."""
    return value.rank > 0 and value.shape[0] > 1 and value.strides[:1] == (math.prod(value.shape[1:]),)


def at_least_one(lengths: Sequence[Length]) -> list[Any]:
    return [sympy.Ge(formula(length), 1, evaluate=False) for length in lengths]


def _several(lengths: Sequence[Length]) -> Any:
    return sympy.Gt(math.prod(map(formula, lengths)), 1, evaluate=False)


def _equal(a: Length, b: Length) -> Any:
    return sympy.Eq(formula(a), formula(b), evaluate=False)


def _same_shape(given: Arguments) -> ResultShape:
    return ResultShape(given.shape)


def _prelu(given: Arguments) -> ResultShape | Declined:
    return ResultShape(given.shape) if given.has_fixed_channels else _VARYING_CHANNELS


def _normalisation(given: Arguments) -> ResultShape | Declined:
    """Return the shape of a norm's result. A norm refuses to take its statistics over a single value."""
    name = given.call.name
    if given.call.function is not getattr(F, name):
        return Declined(f"it is torch.{name}, which orders its parameters in another way")
    if not given.has_fixed_channels:
        return _VARYING_CHANNELS
    rows, channels, *spatial = given.shape
    if name == "group_norm":
        return ResultShape(given.shape, [_several([rows, channels // given.get("num_groups"), *spatial])])
    if name == "instance_norm":
        return ResultShape(given.shape, [_several(spatial)] if given.get("use_input_stats", True) else [])
    return ResultShape(given.shape, [_several([rows, *spatial])] if given.get("training") else [])


def _layer_norm(given: Arguments) -> ResultShape | Declined:
    normalised = given.shape[-len(given.get("normalized_shape")) :]
    if not all(isinstance(length, int) for length in normalised):
        return Declined("it normalises over a length that follows an axis")
    return ResultShape(given.shape)


def _linear(given: Arguments) -> ResultShape | Declined:
    weight, bias = given.get("weight"), given.get("bias")
    if len(weight.shape) != 2:
        return Declined("its weight is no matrix")
    if bias is not None and len(bias.shape) > 1:
        return Declined("its bias has rows, which must match the input's")
    return ResultShape([*given.shape[:-1], weight.shape[0]], [_equal(given.shape[-1], weight.shape[1])])


def _flatten(given: Arguments) -> ResultShape | Declined:
    shape = given.shape
    if not shape:
        return Declined("its input is a single number")
    start, stop = given.get("start_dim", 0) % len(shape), given.get("end_dim", -1) % len(shape) + 1
    return ResultShape([*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


def _windows(
    given: Arguments, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, rounds_up: bool = False
) -> ResultShape:
    """Count the windows of a convolution or a pooling along each spatial axis. Each axis needs at least one."""
    lengths = zip(given.shape[2:], kernel, stride, padding, dilation, strict=True)
    spatial = [(n + 2 * p - d * (k - 1) - 1 + (s - 1 if rounds_up else 0)) // s + 1 for n, k, s, p, d in lengths]
    return ResultShape([given.shape[0], given.usual[1], *spatial], at_least_one(spatial))


def _convolution(given: Arguments) -> ResultShape | Declined:
    kernel, padding = given.get("weight").shape[2:], given.get("padding", 0)
    if not given.has_fixed_channels:
        return _VARYING_CHANNELS
    if padding == "same":
        return ResultShape([given.shape[0], given.usual[1], *given.shape[2:]])
    padding = [0] * len(kernel) if padding == "valid" else given.for_each_axis("padding", 0)
    return _windows(given, kernel, given.for_each_axis("stride", 1), padding, given.for_each_axis("dilation", 1))


def _transposed_convolution(given: Arguments) -> ResultShape | Declined:
    if not given.has_fixed_channels:
        return _VARYING_CHANNELS
    defaults = {"stride": 1, "padding": 0, "output_padding": 0, "dilation": 1}
    settings = [given.for_each_axis(parameter, default) for parameter, default in defaults.items()]
    lengths = zip(given.shape[2:], given.get("weight").shape[2:], *settings, strict=True)
    spatial = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, extra, d in lengths]
    return ResultShape([given.shape[0], given.usual[1], *spatial], assumes=at_least_one(spatial))


def _pooling(given: Arguments) -> ResultShape | Declined:
    if not given.has_fixed_channels:
        return _VARYING_CHANNELS
    kernel, padding = given.for_each_axis("kernel_size"), given.for_each_axis("padding", 0)
    stride = given.for_each_axis("stride") if given.get("stride") else kernel
    dilation = given.for_each_axis("dilation", 1) if given.call.name.startswith("max") else [1] * len(kernel)
    settings = zip(kernel, stride, padding, dilation, strict=True)
    if given.get("ceil_mode") and any(s + p > d * (k - 1) + 1 for k, s, p, d in settings):
        return Declined("rounding up could start a window in the padding, which torch leaves out")
    return _windows(given, kernel, stride, padding, dilation, rounds_up=given.get("ceil_mode"))


def _adaptive_pooling(given: Arguments) -> ResultShape | Declined:
    sizes = given.for_each_axis("output_size")
    if not all(isinstance(size, int) for size in sizes):
        return Declined("it leaves a length as it is")
    return ResultShape([*given.shape[:2], *sizes])


def _interpolation(given: Arguments) -> ResultShape | Declined:
    if given.get("size") is not None:
        spatial = given.for_each_axis("size")
    else:
        factors = given.for_each_axis("scale_factor")
        if not all(isinstance(factor, (int, float)) and factor == int(factor) for factor in factors):
            return Declined("its factor is no whole number")
        spatial = [length * int(factor) for length, factor in zip(given.shape[2:], factors, strict=True)]
    return ResultShape([*given.shape[:2], *spatial], assumes=at_least_one(spatial))


def _arithmetic(given: Arguments) -> ResultShape | Declined:
    """Return the first operand's shape, with the conditions under which the second broadcasts to it."""
    other = given.get("other")
    if isinstance(other, (int, float)):
        return ResultShape(given.shape)
    if not hasattr(other, "shape") or len(other.shape) > len(given.shape):
        return Declined("its second operand is no tensor, or has more axes than its first")
    needs, assumes = [], []
    for a, b in zip(reversed(given.shape), reversed(other.shape), strict=False):
        if formula(b) not in (formula(a), 1):
            needs.append(sympy.Or(_equal(a, b), _equal(a, 1), _equal(b, 1), evaluate=False))
            assumes.append(_equal(a, b))
    return ResultShape(given.shape, needs, assumes)


def _concatenation(given: Arguments) -> ResultShape | Declined:
    first, *others = (list(tensor.shape) for tensor in given.get("tensors"))
    if any(len(other) != len(first) for other in others):
        return Declined("its operands differ in rank")
    dim = given.get("dim", given.kwargs.get("axis", 0)) % len(first)
    shape, needs = list(first), []
    for other in others:
        shape[dim] = shape[dim] + other[dim]
        pairs = [(first[d], other[d]) for d in range(len(first)) if d != dim]
        needs += [_equal(a, b) for a, b in pairs if formula(a) != formula(b)]
    return ResultShape(shape, needs)


ShapeRule = Callable[[Arguments], ResultShape | Declined]


def _for_spatial_ranks(form: str, rule: ShapeRule, ranks: Sequence[int] = (1, 2, 3)) -> dict[str, ShapeRule]:
    """Return the rule under each name that `form` gives, for inputs that have a batch axis."""

    def of_rank(rank: int) -> ShapeRule:
        return lambda given: rule(given) if len(given.shape) == rank + 2 else Declined("its input has no batch axis")

    return {form.format(rank): of_rank(rank) for rank in ranks}


RULES: dict[str, ShapeRule] = {
    **dict.fromkeys((*ops.ACTIVATIONS, "dropout", "contiguous"), _same_shape),
    **dict.fromkeys(ops.ARITHMETIC, _arithmetic),
    **dict.fromkeys(("batch_norm", "instance_norm", "group_norm"), _normalisation),
    **_for_spatial_ranks("conv{}d", _convolution),
    **_for_spatial_ranks("conv_transpose{}d", _transposed_convolution),
    **_for_spatial_ranks("max_pool{}d", _pooling),
    **_for_spatial_ranks("avg_pool{}d", _pooling, ranks=(1, 2)),  # that of rank 3 needs more than its windows
    **_for_spatial_ranks("adaptive_avg_pool{}d", _adaptive_pooling),
    "prelu": _prelu,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "flatten": _flatten,
    "interpolate": _interpolation,
    "cat": _concatenation,
}
