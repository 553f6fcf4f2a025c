"""Questions about shapes that several reporting rules ask."""

from __future__ import annotations

import math

from . import Call, Study
from .arguments import requested_shape


def splits_rows(study: Study, call: Call) -> bool:
    """Whether a reshape cuts the batch axis into groups, and leaves each sample whole."""
    if call.name not in ("view", "reshape", "unflatten") or not call.inputs:
        return False
    x = call.inputs[0]
    varying = study.varying(call, x)
    if call.name == "unflatten":
        return bool(varying[call.given("dim")])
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
