"""Carry on when cuDNN refuses a BatchNorm."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

_FAILED_PART_WAY = "CUDNN_STATUS_INTERNAL_ERROR"
REFUSALS = (_FAILED_PART_WAY, "CUDNN_STATUS_NOT_SUPPORTED")
MOST_SURE_ROWS = 65535  # no kernel is known to fail part way up to here, so the statistics need no copy


def is_refusal(message: str) -> bool:
    return any(status in message for status in REFUSALS)


def may_have_written(error: RuntimeError) -> bool:
    return _FAILED_PART_WAY in str(error)


@functools.cache
def _warn_once() -> None:
    warnings.warn("cuDNN refused a BatchNorm; fxguard runs such calls without cuDNN", RuntimeWarning, stacklevel=2)


def batch_norm(call: Any, *args: Any) -> torch.Tensor:
    """`call` on the eight arguments of `F.batch_norm`, or torch's own kernel if cuDNN refuses."""
    if torch.compiler.is_compiling():
        return call(*args)
    # A kernel that fails part way may have written to the statistics already.
    saved = [(statistic, statistic.clone()) for statistic in args[1:3] if statistic is not None and args[5]]
    try:
        return call(*args)
    except RuntimeError as error:
        for statistic, before in saved:
            statistic.copy_(before)
        return after_refusal(error, *args)


def after_refusal(error: RuntimeError, *args: Any) -> torch.Tensor:
    if not is_refusal(str(error)):
        raise error
    _warn_once()
    x, mean, var, weight, bias, training, momentum, eps = args
    return torch.native_batch_norm(x, weight, bias, mean, var, training, momentum, eps)[0]
