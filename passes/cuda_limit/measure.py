"""Measure the entries of `limits.json` on this machine's GPU. `fxguard probe` runs this."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxguard.rules import limits

from .probe_calls import SHAPES, ProbeCall

WORKS, FAILS, OUT_OF_MEMORY, NOT_MEASURED = "works", "fails", "out of memory", "not measured"
#: Tries one of `SHAPES`, by its name, at a number of rows.
Attempt = Callable[[str, int], str]

#: The first probe of each limit.
PROBES = {name: probe for name, probe in SHAPES.items() if name == probe.limit}

# Only torch's own allocator raises OutOfMemoryError. The driver, cuDNN, cuBLAS and cuSOLVER say it in words.
_MEMORY_WORDS = (
    "out of memory", "alloc_failed", "allocation_failed", "can't allocate memory", "bad_alloc",
    "unable to find an engine",  # cuDNN, perhaps for a workspace that does not fit
)  # fmt: skip
# Far above the rounding of half precision, and far below what a kernel that skips or mixes up rows leaves.
_WRONG_VALUES = 0.1
_FEWEST_ROWS = 2
# Each attempt takes seconds. One that takes this long has hung the GPU.
_MOST_SECONDS = 300
# From this many units in a row, twice the limit would not fit in memory.
_WIDE_ROW = 256


def make_input(probe: ProbeCall, rows: int, device: str) -> Tensor:
    x = torch.randn(rows, *probe.row, dtype=probe.dtype, device=device)
    return x.contiguous(memory_format=torch.channels_last) if probe.channels_last else x


def attempt(probe: ProbeCall, rows: int, device: str) -> str:
    """WORKS, FAILS or OUT_OF_MEMORY."""
    try:
        x = make_input(probe, rows, device)
        last = _last_rows(probe, x)
        if not last.isfinite().all():
            return FAILS
        if probe.repeatable:  # a kernel may leave the last rows unwritten, and raise nothing
            alone = _last_rows(probe, x[-_FEWEST_ROWS:].clone())
            if (last - alone).norm() > _WRONG_VALUES * alone.norm():
                return FAILS
        return WORKS
    except (torch.OutOfMemoryError, MemoryError):
        return OUT_OF_MEMORY
    except RuntimeError as error:
        return OUT_OF_MEMORY if any(words in str(error).lower() for words in _MEMORY_WORDS) else FAILS


def _last_rows(probe: ProbeCall, x: Tensor) -> Tensor:
    """Of the result, or for a probe of backward, of the input's gradient."""
    x = x.detach().requires_grad_(probe.backward)
    with torch.set_grad_enabled(probe.backward):
        result = probe.op(x)
    if probe.backward:
        result.backward(result.detach())
        assert x.grad is not None
        result = x.grad
    return result[-_FEWEST_ROWS:].to(torch.float32, copy=True)


def in_new_process(shape: str, sizes: Sequence[int], device: str = "cuda") -> list[str]:
    """An attempt at each size in turn. Some CUDA errors spoil every later call, so only the last may be one to fail."""
    command = [sys.executable, "-m", __name__, shape, device, *map(str, sizes)]
    # fxguard may be importable only through this process's path, as it is from a checkout.
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, check=False, env=environment, timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        return [f"{NOT_MEASURED} (no answer in {_MOST_SECONDS} s)"] * len(sizes)
    if done.returncode != 0:  # as when the system kills it for the memory that it takes
        last_line = done.stderr.strip().rpartition("\n")[2]
        return [f"{NOT_MEASURED} (exit status {done.returncode}: {last_line})"] * len(sizes)
    return json.loads(done.stdout.splitlines()[-1])


def _isolated(shape: str, rows: int) -> str:
    return in_new_process(shape, [rows])[0]


class _Unknown(Exception):
    """An attempt neither worked nor failed."""


def measure(name: str, most: int, run: Attempt = _isolated) -> int | str | None:
    """The limit on this GPU: the lowest over its shapes, None if it is gone, or the reason that it is not known."""
    found, reasons = [], []
    for shape, probe in SHAPES.items():
        if probe.limit == name:
            try:
                found.append(_measure_shape(shape, probe, most, run))
            except _Unknown as reason:
                reasons.append(str(reason))
    lowest = min((number for number in found if number is not None), default=None)
    # Some of the shapes are enough to lower a limit, but it takes them all to confirm, raise or lift it.
    if reasons and (lowest is None or lowest >= most):
        return reasons[0]
    return lowest


def _measure_shape(shape: str, probe: ProbeCall, most: int, run: Attempt) -> int | None:
    def works(rows: int) -> bool:
        outcome = run(shape, rows)
        if outcome not in (WORKS, FAILS):
            raise _Unknown(f"{outcome} at {rows} rows of {shape}")
        return outcome == WORKS

    edge = probe.most_rows(most)
    if not works(edge):
        if not works(_FEWEST_ROWS):
            raise _Unknown(f"{shape} fails at any size")
        good, bad = _FEWEST_ROWS, edge
    elif not works(edge + 1):
        return most
    else:
        good = edge + 1
        bad = good + 1 if probe.elements >= _WIDE_ROW else 2 * good + 1
        if works(bad):
            return None
    while bad - good > 1:
        middle = (good + bad) // 2
        if works(middle):
            good = middle
        else:
            bad = middle
    return probe.amount(good)


def measure_all() -> Iterator[tuple[str, int | str | None]]:
    return ((name, measure(name, limit.most)) for name, limit in limits.table().items())


def document(results: dict[str, Any]) -> dict[str, Any]:
    """What `limits.table` reads. An entry that could not be measured is left out, so that the shipped one holds."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "limits": {name: value for name, value in results.items() if not isinstance(value, str)},
        "not_measured": {name: value for name, value in results.items() if isinstance(value, str)},
    }


if __name__ == "__main__":
    _shape, _device, *_sizes = sys.argv[1:]
    print(json.dumps([attempt(SHAPES[_shape], int(rows), _device) for rows in _sizes]))
