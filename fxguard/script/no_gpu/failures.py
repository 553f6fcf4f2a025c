"""Tell whether a script has failed only because it has no real GPU."""

from __future__ import annotations

import re

from ...core.code import Owner, owner_of_module
from ...core.location import Location
from ...errors import describe
from ..account import Cause, Stop
from ..inside import stack
from .machine import IN_A_FORKED_WORKER, AbsentGpus

_MOST_GUESSED = 8  # GPUs, as on the usual node
_KERNEL = re.compile(r"Could not run '([^']+)' with arguments from the '\w*CPU' backend")
_NEEDS_A_KERNEL = re.compile(
    r"(must be|[Ee]xpected) (an? |on )?(CUDA|cuda|GPU)|is_cuda\(\)"
    r"|[Nn]ot (implemented|supported) (for|on) (the )?'?(CPU|cpu)"
    r"|No (available kernel|viable backend)|[Tt]riton|active drivers"
)
_NEEDS_A_DRIVER = re.compile(r"NVIDIA driver|not compiled with CUDA|No CUDA GPUs|libcud|accelerator device|CUDA error")
#: Errors that the CPU, gloo or the lack of autocast may give in CUDA's place.
_OF_THE_STAND_INS = re.compile(r"\bcpu\b|\b(half|b?float16)\b|does not support|with gloo", re.IGNORECASE)
_HOUSEKEEPING = re.compile(r"\btorch\.cuda\.(?!amp|\w+Tensor|is_available)")
_ABOUT_GPUS = re.compile(r"(?<![\w/])(cuda|gpus?|nccl)\b|is_cuda|_gpus?\b|\bngpu|device_count", re.IGNORECASE)


def stop_for(gpus: AbsentGpus, error: BaseException, line: Location) -> Stop | None:
    """Return the stop for an error that a machine with GPUs might not give, or None for any other."""
    if not gpus.are_absent or IN_A_FORKED_WORKER in str(error):
        return None
    text, where = str(error), f"({describe(error)}, at {line})"
    if kernel := _kernel_of(error, line):
        return Stop(Cause.UNDECIDED, f"{kernel} exists only for CUDA, and this dry run is on the CPU {where}")
    is_about_gpus = _is_about_gpus(error, line)
    if is_about_gpus and gpus.was_asked and not gpus.account.has_called_a_model and (count := _next_guess(gpus)):
        return Stop(Cause.AGAIN, wishes={"gpus": count, "guesses_gpus": True})
    is_a_stand_ins = isinstance(error, AttributeError) and owner_of_module(type(error.obj).__module__) is Owner.FXGUARD
    is_a_stand_ins |= bool(_HOUSEKEEPING.search(line.text()))
    has_stood_in = gpus.are_used or gpus.count is not None
    may_be_ours = (
        is_about_gpus or is_a_stand_ins or (isinstance(error, RuntimeError) and _OF_THE_STAND_INS.search(text))
    )
    if _NEEDS_A_DRIVER.search(text) or (has_stood_in and may_be_ours):
        return Stop(Cause.UNDECIDED, f"the script fails on the CPU where a real GPU might not {where}")
    return None


def _kernel_of(error: BaseException, line: Location) -> str:
    """Return the name of the operator, or else the innermost line outside torch that has called it."""
    if named := _KERNEL.search(str(error)):
        return named[1]
    if not _NEEDS_A_KERNEL.search(str(error)):
        return ""
    innermost = [line, *stack.lines_of(error, Owner.USER, Owner.LIBRARY)][-1]
    return f"what `{innermost.text().strip()}` calls"


def _is_about_gpus(error: BaseException, line: Location) -> bool:
    """The source counts only where it refuses on purpose, or divides by a count. Many a failing line has `.cuda()`."""
    if isinstance(error, (OSError, LookupError, AttributeError, NameError)):
        return False
    statement = line.text().strip()
    texts = [str(error)]
    if isinstance(error, ZeroDivisionError) or statement.startswith("assert"):
        texts.append(statement)
    elif isinstance(error, SystemExit) or statement.startswith("raise"):
        texts += [line.text(offset) for offset in (-2, -1, 0)]
    return any(map(_ABOUT_GPUS.search, texts))


def _next_guess(gpus: AbsentGpus) -> int:
    """Return how many GPUs to tell a script of that will not start with those it was told of, or 0 to give up."""
    if gpus.count is None:
        return gpus.local_ranks
    return 2 * gpus.count if gpus.process.orders.guesses_gpus and gpus.count < _MOST_GUESSED else 0
