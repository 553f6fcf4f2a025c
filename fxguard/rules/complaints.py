"""What an error is about, where only the words of torch or Python tell. No rule reads a message itself."""

from __future__ import annotations

from . import Failure

_CUDA_WORDS = ("cuda", "cudnn", "cusolver", "32-bit", "int_max", "attention", "mha_")


def is_about_nan(failure: Failure) -> bool:
    """As from a distribution's checks of its parameters."""
    return "nan" in failure.message.lower() or "invalid" in failure.message


def is_about_unpacking(failure: Failure) -> bool:
    """As from `a, b = x.chunk(2)` with one row."""
    return failure.error_type is ValueError and "unpack" in failure.message


def is_from_a_cuda_kernel(failure: Failure) -> bool:
    return any(word in failure.message.lower() for word in _CUDA_WORDS)
