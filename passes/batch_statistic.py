from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from fxguard.rules import Call, Edit, Fault, Kind, Repair, Rule, Study, Written, tree
from fxguard.rules.complaints import is_about_nan


class BatchStatistic(Rule):
    """`std` or `var` is taken over a single value, and is silently NaN.

    The sample variance divides by n - 1. Standardising advantages or features over a batch of one gives NaN, and
    nothing is raised. So does pooling the deviation over the frames of a clip that yields just one.

    Not repaired: skipping the standardisation and taking a zero deviation are both defensible, and they differ.
    """

    code = "FXG302"
    name = "batch-statistic"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure in study.failures:
            if failure.kind is Kind.VALUES:
                continue
            # A NaN may also surface as an error, in a distribution's own checks.
            suspects = [call for call in failure.ancestors() if _is_over_one_value(call)]
            if suspects and (failure.kind is Kind.NON_FINITE or is_about_nan(failure)):
                call, axis = suspects[0], study.other_axis(failure.sizes)
                remedy = f"pad the {axis} to give two values" if axis else "skip it for one row"
                yield Fault.at(
                    call,
                    failure.sizes,
                    f"{call.name}() is taken over a single value",
                    suggestion=f"{remedy}, or pass correction=0 and add an epsilon before dividing",
                    edits=[Edit(call, _uncorrected, f"write {{}} and add an epsilon before dividing, or {remedy}")],
                    bypass=_UnitSpread(),
                    explains=[failure],
                )


def _uncorrected(written: Written) -> Written:
    with contextlib.suppress(LookupError):
        written.operand(2, "unbiased")
        return written.with_operand(2, "unbiased", False)
    return written.with_operand(-1, "correction", 0)


class _UnitSpread(Repair):
    """Gives what follows a deviation of one, with a gradient of zero."""

    def __call__(self, module: Any, call: Any, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = call(input, *args, **kwargs)
        if input.numel() != tree.tensors(result)[0].numel():
            return result
        return tree.map_tensors(lambda statistic: input.reshape(statistic.shape) * 0 + 1, result)


def _is_over_one_value(call: Call) -> bool:
    if call.name in ("cov", "corrcoef"):
        return call.inputs[0].shape[-1:] in ((), (1,))
    is_statistic = call.name in ("std", "var", "std_mean", "var_mean") and bool(call.outputs)
    return is_statistic and math.prod(call.inputs[0].shape) == math.prod(call.outputs[0].shape)
