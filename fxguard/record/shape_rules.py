"""What the commonest layers make of lengths that follow the axes, and what they need of them.

torch's own fake kernels take tens of milliseconds for such a call, and add guards for each choice of kernel. A rule
here is used only where a real run has made the same call with the same fixed lengths, so it checks nothing else. Each
layer here is also known to be harmless at a length of one, unless its rule says otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import sympy
import torch
import torch.nn.functional as F
from torch import Tensor

from ..contract.records import Call
from ..core import private

Length = Any  # an int or a SymInt


class ResultShape(NamedTuple):
    shape: Sequence[Length]
    needs: Sequence[Any] = ()  # the call raises unless each of these formulas holds
    assumes: Sequence[Any] = ()  # the shape is right only where each of these does


class Given:
    """A call's arguments, with its fake tensors."""

    def __init__(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any], usual: Sequence[int]) -> None:
        self.function, self.args, self.kwargs = call.function, args, kwargs
        self.usual = usual  # the shape of the result in the real run

    def get(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def shape(self) -> list[Length]:
        return list(self.get(0, "input").shape)

    def for_each_axis(self, position: int, name: str, default: Any = None) -> list[Any]:
        """An argument that has one number for all spatial axes, or one for each."""
        value, count = self.get(position, name, default), len(self.shape) - 2
        values = list(value) if isinstance(value, (tuple, list)) else [value]
        return values * count if len(values) == 1 else values


def formula(length: Length) -> Any:
    return private.expression(length)[0] if isinstance(length, torch.SymInt) else sympy.Integer(length)


def hint(length: Length) -> int:
    return int(private.expression(length)[1]) if isinstance(length, torch.SymInt) else length


def _at_least_one(lengths: Sequence[Length]) -> list[Any]:
    return [sympy.Ge(formula(length), 1, evaluate=False) for length in lengths]


def _several(lengths: Sequence[Length]) -> Any:
    return sympy.Gt(math.prod(map(formula, lengths)), 1, evaluate=False)


def _equal(a: Length, b: Length) -> Any:
    return sympy.Eq(formula(a), formula(b), evaluate=False)


def _has_fixed_channels(given: Given) -> bool:
    return len(given.shape) > 1 and isinstance(given.shape[1], int)


def _same_shape(given: Given) -> ResultShape:
    return ResultShape(given.shape)


def _batch_norm(given: Given) -> ResultShape | None:
    if given.function is not F.batch_norm or not _has_fixed_channels(given):
        return None
    rows, _, *spatial = given.shape
    return ResultShape(given.shape, [_several([rows, *spatial])] if given.get(5, "training") else [])


def _instance_norm(given: Given) -> ResultShape | None:
    if given.function is not F.instance_norm or not _has_fixed_channels(given):
        return None
    return ResultShape(given.shape, [_several(given.shape[2:])] if given.get(5, "use_input_stats", True) else [])


def _group_norm(given: Given) -> ResultShape | None:
    if given.function is not F.group_norm or not _has_fixed_channels(given):
        return None
    rows, channels, *spatial = given.shape
    return ResultShape(given.shape, [_several([rows, channels // given.get(1, "num_groups"), *spatial])])


def _layer_norm(given: Given) -> ResultShape | None:
    normalised = given.shape[-len(given.get(1, "normalized_shape")) :]
    return ResultShape(given.shape) if all(isinstance(length, int) for length in normalised) else None


def _linear(given: Given) -> ResultShape | None:
    weight = given.get(1, "weight")
    if weight.dim() != 2:
        return None
    return ResultShape([*given.shape[:-1], weight.shape[0]], [_equal(given.shape[-1], weight.shape[1])])


def _flatten(given: Given) -> ResultShape | None:
    shape, start, end = given.shape, given.get(1, "start_dim", 0), given.get(2, "end_dim", -1)
    if not shape:
        return None
    start, stop = start % len(shape), end % len(shape) + 1
    return ResultShape([*shape[:start], math.prod(shape[start:stop]), *shape[stop:]])


def _windows(
    given: Given, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any, rounds_up: bool = False
) -> ResultShape:
    """Of a convolution or a pooling."""
    lengths = zip(given.shape[2:], kernel, stride, padding, dilation, strict=True)
    spatial = [(n + 2 * p - d * (k - 1) - 1 + (s - 1 if rounds_up else 0)) // s + 1 for n, k, s, p, d in lengths]
    return ResultShape([given.shape[0], given.usual[1], *spatial], _at_least_one(spatial))


def _convolution(given: Given) -> ResultShape | None:
    kernel, padding = given.get(1, "weight").shape[2:], given.get(4, "padding", 0)
    if not _has_fixed_channels(given):
        return None
    if padding == "same":
        return ResultShape([given.shape[0], given.usual[1], *given.shape[2:]])
    padding = [0] * len(kernel) if padding == "valid" else given.for_each_axis(4, "padding", 0)
    return _windows(given, kernel, given.for_each_axis(3, "stride", 1), padding, given.for_each_axis(5, "dilation", 1))


def _transposed_convolution(given: Given) -> ResultShape | None:
    if not _has_fixed_channels(given):
        return None
    settings = [(3, "stride", 1), (4, "padding", 0), (5, "output_padding", 0), (7, "dilation", 1)]
    kernel, each = given.get(1, "weight").shape[2:], [given.for_each_axis(*setting) for setting in settings]
    lengths = zip(given.shape[2:], kernel, *each, strict=True)
    spatial = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, s, p, extra, d in lengths]
    return ResultShape([given.shape[0], given.usual[1], *spatial], assumes=_at_least_one(spatial))


def _pooling(given: Given, dilation: Sequence[int], ceil_mode: bool) -> ResultShape | None:
    kernel, padding = given.for_each_axis(1, "kernel_size"), given.for_each_axis(3, "padding", 0)
    stride = given.for_each_axis(2, "stride") if given.get(2, "stride") else kernel
    # Rounding up could then start a window in the padding, which torch leaves out.
    may_start_outside = any(
        s + p > d * (k - 1) + 1 for k, s, p, d in zip(kernel, stride, padding, dilation, strict=True)
    )
    if not _has_fixed_channels(given) or (ceil_mode and may_start_outside):
        return None
    return _windows(given, kernel, stride, padding, dilation, rounds_up=ceil_mode)


def _max_pooling(given: Given) -> ResultShape | None:
    return _pooling(given, given.for_each_axis(4, "dilation", 1), given.get(5, "ceil_mode"))


def _average_pooling(given: Given) -> ResultShape | None:
    return _pooling(given, [1] * (len(given.shape) - 2), given.get(4, "ceil_mode"))


def _adaptive_pooling(given: Given) -> ResultShape | None:
    sizes = given.for_each_axis(1, "output_size")
    return ResultShape([*given.shape[:2], *sizes]) if all(isinstance(size, int) for size in sizes) else None


def _interpolation(given: Given) -> ResultShape | None:
    if given.get(1, "size") is not None:
        spatial = given.for_each_axis(1, "size")
    else:
        factors = given.for_each_axis(2, "scale_factor")
        if not all(isinstance(factor, (int, float)) and factor == int(factor) for factor in factors):
            return None
        spatial = [length * int(factor) for length, factor in zip(given.shape[2:], factors, strict=True)]
    return ResultShape([*given.shape[:2], *spatial], assumes=_at_least_one(spatial))


def _elementwise(given: Given) -> ResultShape | None:
    other = given.get(1, "other")
    if not isinstance(other, Tensor):
        return ResultShape(given.shape) if isinstance(other, (int, float)) else None
    if other.dim() > len(given.shape):
        return None
    needs, assumes = [], []
    for a, b in zip(reversed(given.shape), reversed(other.shape), strict=False):
        if formula(b) not in (formula(a), 1):
            needs.append(sympy.Or(_equal(a, b), _equal(a, 1), _equal(b, 1), evaluate=False))
            assumes.append(_equal(a, b))
    return ResultShape(given.shape, needs, assumes)


def _concatenation(given: Given) -> ResultShape | None:
    first, *others = given.get(0, "tensors")
    dim = given.get(1, "dim", given.kwargs.get("axis", 0)) % first.dim()
    if any(other.dim() != first.dim() for other in others):
        return None
    shape, needs = list(first.shape), []
    for other in others:
        shape[dim] = shape[dim] + other.shape[dim]
        pairs = [(first.shape[d], other.shape[d]) for d in range(first.dim()) if d != dim]
        needs += [_equal(a, b) for a, b in pairs if formula(a) != formula(b)]
    return ResultShape(shape, needs)


ShapeRule = Callable[[Given], ResultShape | None]


def _for_spatial_ranks(form: str, rule: ShapeRule, ranks: Sequence[int] = (1, 2, 3)) -> dict[str, ShapeRule]:
    """The rule under each name that `form` gives, for inputs that have a batch axis."""

    def of_rank(rank: int) -> ShapeRule:
        return lambda given: rule(given) if len(given.shape) == rank + 2 else None

    return {form.format(rank): of_rank(rank) for rank in ranks}


_ACTIVATIONS = (
    "relu", "relu_", "relu6", "gelu", "silu", "elu", "mish", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu",
    "sigmoid", "tanh", "dropout", "contiguous",
)  # fmt: skip
RULES: dict[str, ShapeRule] = {
    **dict.fromkeys(_ACTIVATIONS, _same_shape),
    **dict.fromkeys(("add", "add_", "sub", "mul", "mul_"), _elementwise),
    **_for_spatial_ranks("conv{}d", _convolution),
    **_for_spatial_ranks("conv_transpose{}d", _transposed_convolution),
    **_for_spatial_ranks("max_pool{}d", _max_pooling),
    **_for_spatial_ranks("avg_pool{}d", _average_pooling, ranks=(1, 2)),  # that of rank 3 needs more than its windows
    **_for_spatial_ranks("adaptive_avg_pool{}d", _adaptive_pooling),
    "prelu": lambda given: _same_shape(given) if _has_fixed_channels(given) else None,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "linear": _linear,
    "flatten": _flatten,
    "interpolate": _interpolation,
    "cat": _concatenation,
}
#: Their other tensors may follow the axes too. Those of the rest are weights.
JOINING = frozenset({"add", "add_", "sub", "mul", "mul_", "cat"})
