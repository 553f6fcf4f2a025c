"""Calls that treat each row alike, and the proof that a model made of them needs no symbolic run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ..contract.cover import Basis, Cover
from ..contract.records import Call, Role, Trace, Value
from ..core import tree
from ..core.formula import BATCH, Dim
from ..sizes import SizeSet
from .program import Program

#: From two rows on, their result's first axis is their inputs', and the rest of it does not depend on that axis.
ROW_WISE = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "batch_norm",
    "group_norm", "layer_norm", "linear", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "relu",
    "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "sigmoid", "tanh", "dropout", "add", "add_",
    "sub", "mul", "mul_", "flatten",
})  # fmt: skip
_ELEMENTWISE = frozenset({"add", "add_", "sub", "mul", "mul_"})  # whose other operand may have rows too


def keeps_rows(call: Call, has_rows: Callable[[Value], bool]) -> bool:
    """Whether a real call would do the same to any number of rows. `has_rows` says whose first axis that changes."""
    x, result = call.argument(0, ""), call.result
    if call.name not in ROW_WISE or not isinstance(x, Value) or not isinstance(result, Value) or "out" in call.kwargs:
        return False
    if x.rank < 2 or not has_rows(x) or x.shape[0] < 2 or result.shape[:1] != x.shape[:1]:
        return False
    if result.strides[:1] != (math.prod(result.shape[1:]),) or _works_on_the_first_axis(call, x):
        return False
    if call.name in _ELEMENTWISE:
        return all(value.rank == x.rank if has_rows(value) else _ignores_rows(call, value, x) for value in call.inputs)
    return all(not has_rows(weight) and _ignores_rows(call, weight, x) for weight in call.inputs[1:])


def _works_on_the_first_axis(call: Call, x: Value) -> bool:
    if call.name == "layer_norm":
        return len(call.argument(1, "normalized_shape")) == x.rank
    return call.name == "flatten" and call.argument(1, "start_dim", 0) in (0, -x.rank)


def _ignores_rows(call: Call, weight: Value, x: Value) -> bool:
    """Whether an operand without the batch axis also leaves that axis alone."""
    if call.name.startswith("conv"):
        return weight.rank <= x.rank  # otherwise the input has no batch axis, and its first one is channels
    return call.name == "linear" or weight.rank < x.rank or (weight.rank == x.rank and weight.shape[0] == 1)


def proof_by_rows(program: Program, real: Trace, sizes: SizeSet) -> Trace | None:
    """What a symbolic run would give, if the model never asks for a size and each call on its rows keeps them.

    Nothing in it can then tell one size from another. This saves importing torch's compiler, which takes seconds.
    """
    if real.error or not real.thorough or real.read_a_size or real.reads or real.extension or real.needs_data:
        return None
    if any(axis != 0 for axis in program.example.axes.values()):
        return None
    batched_inputs = {tree.spell(str(path[1]), path[2:]) for path in program.example.axes}
    made: set[Value] = set()

    def has_rows(value: Value) -> bool:
        return value in made or (value.role is Role.INPUT and value.path in batched_inputs)

    for call in real.calls:
        if call.is_kernel or any(value.role is Role.ATTRIBUTE for value in call.inputs):  # made out of our sight
            return None
        if any(map(has_rows, call.inputs)):
            if not keeps_rows(call, has_rows):
                return None
            made.update(call.outputs)
    if not made or any(value.role is Role.ATTRIBUTE for value in real.results.values()):
        return None
    values = [*(value for call in real.calls for value in call.inputs), *made, *real.results.values()]
    shapes = {value: (Dim(value.shape[0], BATCH), *value.shape[1:]) for value in values if has_rows(value)}
    copy = Cover(real, sizes, Basis.PROVEN, shapes=shapes)
    return replace(
        real, real=False, calls=tuple(copy.calls), output=copy.output, results=dict(copy.outputs()), valid_for=sizes,
        non_finite={}, stored_nans=(), digest=(), changed_state=(), thorough=False, skipped_backward=False,
    )  # fmt: skip
