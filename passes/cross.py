from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxguard.rules import Call, Edit, Fault, Repair, Rule, Study, Written
from fxguard.rules.writing import instances, one_for_all, spellings

_ALONG_THE_ROWS = "cross() with no dim crosses along the rows"


class CrossAlong(Repair):
    summary = "crosses along the axis that it uses at other sizes"
    compared_with = "the formula by components"
    uses_module = False

    def __init__(self, skipped: tuple[int, ...]) -> None:
        self.skipped = skipped  # the axes that follow the batch

    def __call__(self, module: Any, call: Any, /, input: Tensor, other: Tensor, dim: Any = None, **kwargs: Any) -> Any:
        axes = [d for d, n in enumerate(input.shape) if d not in self.skipped and n == 3]
        return call(input, other, dim=axes[0] if dim is None and axes else dim, **kwargs)

    def reference(self, module: Any, call: Any, /, input: Tensor, other: Tensor, dim: Any = None, **kwargs: Any) -> Any:
        axis = input.shape.index(3, max(self.skipped) + 1) if dim is None else dim
        (a, b, c), (x, y, z) = input.unbind(axis), other.unbind(axis)
        return torch.stack([b * z - c * y, c * x - a * z, a * y - b * x], axis)


class Cross(Rule):
    """`torch.cross` with no `dim` crosses along the batch when the batch is 3, or along another axis that is.

    It takes the first axis of length 3. At that one size the result is finite, well shaped and wrong.

    The repair passes the axis that the call uses at other sizes, and `fxguard fix` writes it into the call.
    """

    code = "FXG204"
    name = "cross"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for call in study.calls("cross"):
            if call.given("dim") is not None:
                continue
            x, varying = call.inputs[0], study.varying(call, call.inputs[0])
            meant = _meant_axis(study, call)
            if earlier := tuple(d for d in range(meant) if varying[d]):
                lengths = [x.shape[d] for d in earlier]
                sizes = call.where(lambda at: np.any(np.broadcast_arrays(*(at(n) == 3 for n in lengths)), axis=0))
                by_data = x.selected  # other data may select three rows
                axis = study.other_axis(sizes)
                yield Fault.at(
                    call,
                    study.sizes if by_data else sizes,
                    f"cross() with no dim crosses along the {axis} axis" if axis else _ALONG_THE_ROWS,
                    repair=CrossAlong(earlier),
                    suggestion=f"pass dim={meant}",
                    edits=[Edit(call, functools.partial(_with_its_axis, study, call), is_fix=True)],
                    warning=by_data and 3 not in lengths,
                )


def _meant_axis(study: Study, call: Call) -> int:
    x, varying = call.inputs[0], study.varying(call, call.inputs[0])
    return next((d for d, n in enumerate(x.shape) if n == 3 and not varying[d]), 0)


def _with_its_axis(study: Study, call: Call, written: Written) -> Written:
    calls = list(instances(study, call))
    if any(each.given("dim") is not None for _, each in calls):
        raise Edit.conflict("some are given their dim")
    wishes = [spellings(_meant_axis(mode, each), each.inputs[0].rank) for mode, each in calls]
    return written.with_operand(2, "dim", one_for_all(wishes, "dim={}".format))
