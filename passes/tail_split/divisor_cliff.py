from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from fxguard.rules import Call, Evidence, Fault, Rule, Study, UsageError
from fxguard.rules.suspects import rows_of

from .rule import TailSplit
from .steps import declared_step, picks_divisor

_TORCHVISION_STEP = 32


class FastTail(TailSplit):
    summary = "splits off the tail for speed, as asked; results may differ by rounding"
    exact = False


@dataclass(frozen=True)
class DivisorCliff(Rule):
    """A deformable convolution falls back to a tiny step, and runs several times slower.

    torchvision and detectron2 avoid the failure of FXG102 by choosing the largest step that divides the batch. On a
    prime batch such as 131 that is 1. This warns at the sizes where the step falls to an eighth of its default or
    less.

    Nothing fails, so nothing is repaired unless the setting `split` is true. Whole steps then go in one call and the
    rest in a second. Results may differ by rounding.
    """

    code = "FXG404"
    name = "divisor-cliff"
    any_axis = True
    split: bool = False

    def __post_init__(self) -> None:
        if type(self.split) is not bool:
            raise UsageError(f"divisor-cliff.split must be true or false, got {self.split!r}")

    def find(self, study: Study) -> Iterator[Fault]:
        for call in study.calls():
            if call.is_kernel and (step := _default_step(call)):
                sizes = call.where(lambda at: _is_cliff(at(call.inputs[0].shape[0]), step))
                rows = rows_of(study.kernel(call)) if self.split and sizes else None
                yield Fault.at(
                    call,
                    sizes,
                    f"{call.name} finds no good divisor for its step, and is slow",
                    warning=True,
                    repair=FastTail(rows, step) if rows else None,
                    suggestion="turn on the setting divisor-cliff.split",
                    evidence=Evidence.PREDICTED,
                )


def _default_step(call: Call) -> int | None:
    if str(call.function).startswith("torchvision.deform_conv2d"):
        return _TORCHVISION_STEP
    return declared_step(call) if picks_divisor(call) else None


def _is_cliff(rows: Any, step: int) -> Any:
    return (rows > step) & ~np.any([rows % divisor == 0 for divisor in range(step // 8 + 1, step + 1)], axis=0)
