"""Questions about shapes that several reporting rules ask."""

from __future__ import annotations

import math

from fxguard.rules import Call, Study

from .arguments import requested_shape

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "pow", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor")
ELEMENTWISE = frozenset({
    *(form.format(name) for name in _OPERATORS for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__")),
    "true_divide", "multiply", "subtract", "divide", "maximum", "minimum", "max", "min", "clamp", "where", "lerp",
    "masked_fill", "masked_fill_", "logical_and", "logical_or", "bitwise_and", "bitwise_or", "addcmul", "atan2",
    "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "triplet_margin_loss",
    "cosine_similarity", "pairwise_distance",
})  # fmt: skip


def splits_rows(study: Study, call: Call) -> bool:
    """Whether a reshape cuts the batch axis into groups, and leaves each sample whole."""
    if call.name not in ("view", "reshape", "unflatten") or not call.inputs:
        return False
    x = call.inputs[0]
    varying = study.varying(call, x)
    if call.name == "unflatten":
        return bool(varying[call.argument(1, "dim")])
    wanted = requested_shape(call.args[1:], call.kwargs)
    if True not in varying or not all(isinstance(n, int) for n in wanted):
        return False
    axis = varying.index(True)
    if -1 not in wanted:
        return not is_literal(study, call)
    sample, after = math.prod(x.shape[axis + 1 :]), math.prod(wanted[wanted.index(-1) + 1 :])
    return sample > 0 and after % sample == 0


def is_literal(study: Study, call: Call) -> bool:
    """Whether a reshape asks for the same shape at every size."""
    shapes = [requested_shape(each.args[1:], each.kwargs) for each in (call, *study.twins(call))]
    return all(shape == shapes[0] and all(type(n) is int for n in shape) for shape in shapes)
