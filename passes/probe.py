"""Measure the entries of `limits.json` on this machine's GPU. `fxguard probe` runs this."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from . import _limits


@dataclass(frozen=True)
class Probe:
    op: Callable[[Tensor], Tensor]
    row: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    backward: bool = False
    elements: int = 1  # that one row adds to a limit on elements
    channels_last: bool = False


def _attention(x: Tensor, dropout: float = 0.0) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


def _flash(x: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _attention(x)


def _norm(x: Tensor) -> Tensor:
    return torch.nn.BatchNorm1d(x.shape[1], device=x.device)(x)


def _distances(x: Tensor) -> Tensor:
    return torch.cdist(x, x.new_ones(2048, 3), p=1)


_HALF, _IMAGE, _SMALL = torch.float16, (64, 256, 256), (64, 128, 128)
PROBES = {
    "attention-dropout": Probe(lambda x: _attention(x, 0.1), (2, 8, 16)),
    "attention-backward": Probe(_attention, (2, 8, 16), torch.bfloat16, True),
    "attention-flash": Probe(_flash, (2, 8, 16), torch.bfloat16),
    "reflect-1d": Probe(lambda x: F.pad(x, (1, 1), "reflect"), (2, 3), backward=True),
    "reflect-2d": Probe(lambda x: F.pad(x, (1,) * 4, "reflect"), _IMAGE, _HALF, False, 2**22),
    "replicate-2d": Probe(lambda x: F.pad(x, (1,) * 4, "replicate"), _IMAGE, _HALF, True, 64 * 258 * 258),
    "bilinear": Probe(lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), _SMALL, _HALF, True, 2**22, True),
    "nearest": Probe(lambda x: F.interpolate(x, scale_factor=2), _SMALL, _HALF, True, 2**22, True),
    "fractional-pool": Probe(lambda x: F.fractional_max_pool2d(x, 2, output_size=2), (2, 4, 4)),
    "eigvalsh": Probe(lambda x: torch.linalg.eigvalsh(x @ x.mT + torch.eye(4, device=x.device)), (4, 4)),
    "grid-sample": Probe(lambda x: F.grid_sample(x, x.permute(0, 2, 3, 1).tanh(), align_corners=True), (2, 3, 3)),
    "cdist": Probe(_distances, (3,)),
    "cdist-backward": Probe(_distances, (3,), backward=True),
    "batch-norm-rows": Probe(_norm, (8, 16), _HALF, True),
    "batch-norm-elements": Probe(_norm, (256, 64), _HALF, True, 2**14),
    "batch-norm-cudnn": Probe(_norm, (8, 16), backward=True),
}


def make_input(probe: Probe, rows: int, device: str) -> Tensor:
    x = torch.randn(rows, *probe.row, dtype=probe.dtype, device=device)
    return x.contiguous(memory_format=torch.channels_last) if probe.channels_last else x


def attempt(probe: Probe, rows: int, device: str) -> str:
    """ "works", "fails" or "out of memory"."""
    try:
        x = make_input(probe, rows, device).requires_grad_(probe.backward)
        y = probe.op(x)
        if probe.backward:
            y.backward(y.detach())
        last = (x.grad if x.grad is not None else y)[-2:]
        return "works" if last.isfinite().all() else "fails"
    except torch.OutOfMemoryError:
        return "out of memory"
    except RuntimeError:
        return "fails"


def _isolated(name: str, rows: int) -> str:
    """In a process of its own, since some CUDA errors spoil every later call."""
    done = subprocess.run(
        [sys.executable, "-m", __name__, name, str(rows)], capture_output=True, text=True, check=False
    )
    return json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else "not measured"


def measure(name: str, most: int, run: Callable[[str, int], str] = _isolated) -> int | str | None:
    """The limit on this GPU: `most` again, a lower number, None if it is gone, or the reason it is not known."""
    per_row = PROBES[name].elements
    good, bad = 2, most // per_row + 1
    for rows in (good, bad - 1):
        outcome = run(name, rows)
        if outcome == "fails" and rows > 2:
            bad = rows
        elif outcome != "works":
            return f"{outcome} at {rows} rows"
        else:
            good = rows
    if good + 1 == bad and good == most // per_row:
        beyond = [run(name, rows) for rows in (bad, 2 * bad + 1 if per_row == 1 else bad + 1)]
        return most if "fails" in beyond else None if set(beyond) == {"works"} else f"{beyond[-1]} past the limit"
    while bad - good > 1:
        middle = (good + bad) // 2
        good, bad = (middle, bad) if run(name, middle) == "works" else (good, middle)
    return good * per_row


def measure_all() -> Iterator[tuple[str, int | str | None]]:
    return ((name, measure(name, limit.most)) for name, limit in _limits.table().items())


def document(results: dict[str, Any]) -> dict[str, Any]:
    """What `_limits.table` reads. An entry that could not be measured is left out, so that the shipped one holds."""
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "limits": {name: value for name, value in results.items() if not isinstance(value, str)},
        "not_measured": {name: value for name, value in results.items() if isinstance(value, str)},
    }


if __name__ == "__main__":
    print(json.dumps(attempt(PROBES[sys.argv[1]], int(sys.argv[2]), "cuda")))
