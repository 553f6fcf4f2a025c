"""Estimate the work of one torch call from its shapes, in the units of `orders.SECOND`."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import torch

_CALL = 12.0
_ELEMENTS = 2500  # that are read or written in a unit
_PRODUCTS = 15_000  # that are multiplied and summed in a unit
_WITH_BACKWARD = 3
_ON_AN_ACCELERATOR = 100  # times as much arithmetic
_MULTIPLYING = re.compile(r"linear|conv|matmul|mm$|einsum|attention|lstm|gru|rnn")
_LOOKING_UP = ("embedding", "embedding_bag", "getitem", "index_select", "gather")


def of_call(name: str, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor]) -> float:
    """Return the work of a call, and of its backward if it has one."""
    if not outputs:
        return _CALL / 4
    made = sum(tensor.numel() for tensor in outputs)
    sizes = [0] if name in _LOOKING_UP or not inputs else [tensor.numel() for tensor in inputs]
    arithmetic = (made + sum(sizes)) / _ELEMENTS
    if len(sizes) > 1 and _MULTIPLYING.search(name):
        arithmetic += _products(name, inputs, made) / _PRODUCTS
    if outputs[0].device.type != "cpu":
        arithmetic /= _ON_AN_ACCELERATOR
    return (_CALL + arithmetic) * (_WITH_BACKWARD if outputs[0].requires_grad else 1)


def _products(name: str, inputs: Sequence[torch.Tensor], made: int) -> float:
    if name.startswith("conv") and inputs[1].dim() > 2:
        places = inputs[0].numel() if "transpose" in name else made
        return places * math.prod(inputs[1].shape[1:])
    weights = [tensor for tensor in inputs[1:] if isinstance(tensor, torch.nn.Parameter)] or inputs[1:2]
    # Matrices of m*k and k*n values give m*n results by m*k*n products, which is the root of all three together.
    return math.sqrt(inputs[0].numel() * sum(tensor.numel() for tensor in weights) * made)


def of_update(weights: Sequence[torch.Tensor]) -> float:
    """Return the work of an optimizer's step, which goes over each weight about ten times."""
    elements = sum(weight.numel() / (1 if weight.device.type == "cpu" else _ON_AN_ACCELERATOR) for weight in weights)
    return 5 * _CALL * len(weights) + 10 * elements / _ELEMENTS
