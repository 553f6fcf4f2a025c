"""Tell the machine's failures from the model's: memory that ran out, and a CUDA context that is lost.

Neither is an `Exception`, so that no handler meant for the model's own errors takes one for a finding.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from ..core.location import Location
from ..errors import describe

# Only torch's caching allocator raises a type of its own. The others raise RuntimeError.
_NO_MEMORY = (
    "can't allocate memory", "not enough memory", "CUDA out of memory", "CUDA error: out of memory", "std::bad_alloc",
    "_STATUS_ALLOC_FAILED", "_ALLOCATION_FAILED",
)  # fmt: skip
# After one of these, every CUDA call in the process fails.
_STICKY = (
    "device-side assert", "illegal memory access", "an illegal instruction", "misaligned address",
    "unspecified launch failure", "hardware stack error", "invalid program counter", "uncorrectable ECC error",
    "launch timed out",
)  # fmt: skip
RESTART = "That error spoils every later CUDA call, so restart this process before you use the GPU again."


class OutOfMemory(BaseException):
    """A run needed more memory than was free. That says nothing about the model."""


class DeviceLost(BaseException):
    """A kernel has spoilt the CUDA context, so nothing more can run in this process."""

    def __init__(self, message: str, module: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.module, self.location = module, location
        self.size: int | None = None  # of the batch that was running; None for a kernel that was probed alone
        self.training = False
        self.by_original = False  # no repair and no forced value was in the run


def raise_if_machines(error: BaseException, module: str = "", location: Location | None = None) -> None:
    """Raise OutOfMemory or DeviceLost if that is what `error` means, or what the model raised it for."""
    for cause in (error, error.__cause__, error.__context__):
        if any(words in str(cause) for words in _STICKY):
            raise DeviceLost(describe(cause or error), module, location) from None
        if isinstance(cause, (torch.OutOfMemoryError, MemoryError)) or any(words in str(cause) for words in _NO_MEMORY):
            raise OutOfMemory(describe(cause or error)) from None


@contextlib.contextmanager
def watching(gpu: torch.device | None = None) -> Iterator[None]:
    """Turn the machine's errors into OutOfMemory and DeviceLost."""
    try:
        yield
    except Exception as error:
        raise_if_machines(error)
        ask(gpu)
        raise
    ask(gpu)


def ask(gpu: torch.device | None) -> None:
    """Raise DeviceLost if the GPU is spoilt. Kernels report that late, and cuBLAS in words of its own."""
    if gpu is not None and torch.cuda.is_initialized():
        with watching():
            torch.cuda.synchronize(gpu)
