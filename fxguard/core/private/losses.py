"""Read from autograd's graph what a loss is a mean or a sum of."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

_MEAN, _SUM = 1, 2  # as torch's losses number their reductions
_ON_SINGLE_NUMBERS = re.compile(r"(Add|Sub|Rsub|Mul|Div|Neg|ToCopy|Clone|View|Squeeze|Unsqueeze|Alias)Backward")
_MOST_NODES = 64


def reductions_behind(loss: torch.Tensor) -> Iterator[tuple[Any, float, bool]]:
    """Yield each node that makes a term of the loss from many items, with their number, and whether it takes a mean.

    A sum counts as many items as it is then divided by. A node whose saved values this torch hides is left out.
    """
    waiting: list[tuple[Any, float]] = [(loss.grad_fn, 0.0)] if loss.numel() == 1 else []
    for _ in range(_MOST_NODES):
        if not waiting:
            return
        node, divisor = waiting.pop(0)
        try:
            reduction, items = _reduction_of(node) if node else (None, 0)
            if reduction == _MEAN:
                yield node, items, True
            elif reduction == _SUM and divisor:
                yield node, divisor, False
            elif node and not reduction and (items == 1 or _ON_SINGLE_NUMBERS.match(node.name())):
                inner = _divisor_of(node)
                waiting += [(each, inner if not at else 0.0) for at, (each, _) in enumerate(node.next_functions)]
        except (AttributeError, RuntimeError):
            continue


def _reduction_of(node: Any) -> tuple[int | None, float]:
    name = node.name()
    if name in ("MeanBackward0", "SumBackward0"):
        items = math.prod(node._saved_self_sym_sizes)
        return None if items == 1 else _MEAN if name == "MeanBackward0" else _SUM, items
    if name.startswith("NllLoss"):
        return node._saved_reduction, float(node._saved_total_weight)
    if hasattr(node, "_saved_reduction"):
        return node._saved_reduction, node._saved_target.numel()
    return None, 0


def _divisor_of(node: Any) -> float:
    return float(node._saved_other) if node.name().startswith("DivBackward") else 0.0
