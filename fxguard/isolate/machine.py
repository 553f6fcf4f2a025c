"""Tell the model's failures from all others: memory that ran out, a CUDA context that is lost, and our own bugs.

None of those is an `Exception`, so that no handler meant for the model's own errors takes one for a finding.
"""

from __future__ import annotations

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator

import torch

from .. import confine
from ..confine import callers
from ..core import private
from ..core.clock import OutOfTime
from ..core.location import Location
from ..errors import UsageError, describe
from ..grid import Lengths

# Only torch's caching allocator raises a type of its own. The others, and each library of kernels, say it in words.
_NO_MEMORY = re.compile(
    r"can't allocate memory|not enough memory|std::bad_alloc|Cannot allocate memory"
    r"|(CUDA|HIP|XPU|backend|error:|\]:) out of memory"
    r"|_ALLOC(ATION)?_FAILED|_OUT_OF_(DEVICE_|HOST_)?MEMORY|cudaErrorMemoryAllocation|hipErrorOutOfMemory"
    r"|miopenStatusAllocFailed|rocblas_status_memory_error"
)
# cuDNN swallows the error for a workspace that does not fit, and then says one of these.
_NO_ENGINE = re.compile(r"unable to find (an engine|a valid cuDNN algorithm)", re.IGNORECASE)
# After one of these, every CUDA call in the process fails. Up to torch 2.12, any other CUDA error ends with a hint
# about "device-side assertions", which must not be taken for the first.
_STICKY = (
    "device-side assert triggered", "illegal memory access", "an illegal instruction", "misaligned address",
    "unspecified launch failure", "hardware stack error", "invalid program counter", "uncorrectable ECC error",
    "launch timed out",
)  # fmt: skip
RESTART = "That error spoils every later CUDA call, so restart this process before you use the GPU again."


class OutOfMemory(BaseException):
    """A run needed more memory than was free. That says nothing about the model."""


class NoEngine(OutOfMemory):
    """cuDNN has no kernel for a call. The cause may be memory or a limit, so shapes cannot speak for the size."""

    def reason(self) -> str:
        return f"cuDNN found no kernel, for want of memory or for the size itself ({self})"


class DeviceLost(BaseException):
    """A kernel has spoilt the CUDA context, so nothing more can run in this process."""

    def __init__(self, message: str, module: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.module, self.location = module, location
        self.size: int | None = None  # of the batch that was running; None for a kernel that was probed alone
        self.lengths: Lengths = ()
        self.training = False
        self.by_original = False  # no repair and no forced value was in the run


class OwnError(BaseException):
    """fxguard's own code raised. That says nothing about the model either."""


class Unanswerable(OwnError):
    """A run cannot show what the real job would do, as when it may not start a process. The text says why."""


_raised: list[list[str]] = []  # for each step that is under way, the texts of the OwnErrors in it


def own_error(error: Exception) -> OwnError:
    """Return what to raise for an error in fxguard's own code."""
    raise_if_machines(error)
    text = describe(error)
    for texts in _raised:
        texts.append(text)
    return OwnError(text)


def reason(error: BaseException, work: str) -> str:
    """Return why work that could have found a fault at any size was not finished."""
    if isinstance(error, OutOfTime):
        return f"time ran out for {work}; raise time_limit"
    if isinstance(error, NoEngine):
        return error.reason()
    if isinstance(error, Unanswerable):
        return str(error)
    if isinstance(error, OutOfMemory):
        return f"{work} ran out of memory ({error})"
    if isinstance(error, private.Unavailable):
        return f"{work} could not be done: {error}"
    return f"{work} ended in fxguard's own error ({error if isinstance(error, OwnError) else describe(error)})"


@contextlib.contextmanager
def own_code() -> Iterator[None]:
    """Turn any error into an OwnError. It is for code that is all ours, or whose model's errors are already caught."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise own_error(error) from error


@contextlib.contextmanager
def own_errors_raised() -> Iterator[None]:
    """Raise an OwnError again if the model swallowed it, as a bare `except` does."""
    _raised.append([])
    try:
        yield
    finally:
        texts = _raised.pop()
    if texts:
        raise OwnError(texts[0])


def failures() -> tuple[type[BaseException], ...]:
    """Return what ends a step of the user's.

    Scripts call `sys.exit` on NaN, and one error of torch's is no Exception.
    """
    checkpoints = sys.modules.get("torch.distributed.checkpoint")
    return Exception, SystemExit, getattr(checkpoints, "CheckpointException", Exception)


def raise_unless_users(error: BaseException) -> None:
    """Raise what one of the `failures` really means, if that is no failure of the user's code."""
    if isinstance(error, SystemExit):
        handlers = callers.signal_handlers()
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error  # the job is being told to stop
    raise_if_machines(error)
    confine.refuse_if_caused_here(error)


def raise_if_machines(error: BaseException, module: str = "", location: Location | None = None) -> None:
    """Raise OutOfMemory or DeviceLost if that is what `error` means, or what the model raised it for."""
    for cause in (error, error.__cause__, error.__context__):
        if any(words in str(cause) for words in _STICKY):
            raise DeviceLost(describe(cause or error), module, location) from None
        if isinstance(cause, (torch.OutOfMemoryError, MemoryError)) or _NO_MEMORY.search(str(cause)):
            raise OutOfMemory(describe(cause or error)) from None
        if _NO_ENGINE.search(str(cause)):
            raise NoEngine(describe(cause or error)) from None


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
    if gpu is None or not torch.cuda.is_initialized():
        return
    try:
        torch.cuda.synchronize(gpu)
    except RuntimeError as error:
        raise_if_machines(error)
        if not _answers(gpu):  # whatever its words were
            raise DeviceLost(describe(error)) from None
        raise


def _answers(gpu: torch.device) -> bool:
    try:
        torch.cuda.synchronize(gpu)
    except RuntimeError:
        return False
    return True
