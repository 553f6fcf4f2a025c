"""Carry on when cuDNN refuses a BatchNorm."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

REFUSALS = ("CUDNN_STATUS_INTERNAL_ERROR", "CUDNN_STATUS_NOT_SUPPORTED")


def is_refusal(message: str) -> bool:
    return any(status in message for status in REFUSALS)


@functools.cache
def _warn_once() -> None:
    warnings.warn("cuDNN refused a BatchNorm; fxguard runs such calls without cuDNN", RuntimeWarning, stacklevel=2)


def batch_norm(
    call: Any, x: torch.Tensor, mean: Any, var: Any, weight: Any, bias: Any, training: bool, momentum: Any, eps: float
) -> torch.Tensor:
    """`call`, which takes the arguments of `F.batch_norm`, or torch's own kernel if cuDNN refuses."""
    if torch.compiler.is_compiling():
        return call(x, mean, var, weight, bias, training, momentum, eps)
    # A kernel that fails may have written to the statistics already. Only large inputs are worth the copies.
    saved = (
        [(t, t.clone()) for t in (mean, var) if t is not None]
        if training and x.shape[1] and x.dim() > 2 and _is_large(x)
        else []
    )
    try:
        return call(x, mean, var, weight, bias, training, momentum, eps)
    except RuntimeError as error:
        if not is_refusal(str(error)):
            raise
    _warn_once()
    for statistic, before in saved:
        statistic.copy_(before)
    return torch.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps)[0]


def _is_large(x: torch.Tensor) -> bool:
    return type(x.shape[0]) is int and x.shape[0] > 1024
