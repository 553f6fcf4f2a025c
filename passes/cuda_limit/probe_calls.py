"""The calls that `fxguard probe` makes for each limit.

Each op takes one tensor, whose rows it turns into the quantity that is limited, and returns a row for each of them.
A limit on a product has several shapes, which reach the same product from other factors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel


@dataclass(frozen=True)
class ProbeCall:
    limit: str
    op: Callable[[Tensor], Tensor]
    row: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    backward: bool = False
    elements: int = 1  # how much of the limited quantity one row adds
    free_rows: int = 0  # rows that add none
    channels_last: bool = False
    spoils_context: bool = False  # its error makes every later CUDA call of the process fail
    repeatable: bool = True  # a row's result depends neither on chance nor on the other rows

    def amount(self, rows: int) -> int:
        return (rows - self.free_rows) * self.elements

    def most_rows(self, amount: int) -> int:
        return amount // self.elements + self.free_rows


def _attention(x: Tensor, dropout: float = 0.0) -> Tensor:
    return F.scaled_dot_product_attention(x, x, x, dropout_p=dropout)


def _flash(x: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _attention(x)


def _on_second_axis(op: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Makes the rows the heads, or the channels, of one sample."""
    return op(x.unsqueeze(0)).squeeze(0)


def _pad(x: Tensor, mode: str, axes: int) -> Tensor:
    return F.pad(x, (1, 1) * axes, mode)


def _resize(x: Tensor, mode: str, scale: float) -> Tensor:
    return F.interpolate(x, scale_factor=scale, mode=mode)


def _pool(x: Tensor) -> Tensor:
    return F.fractional_max_pool2d(x, 2, output_size=2)


def _eigenvalues(x: Tensor) -> Tensor:
    return torch.linalg.eigvalsh(x + x.mT)


def _eigenvalues_and_vectors(x: Tensor) -> Tensor:
    return torch.linalg.eigh(x + x.mT).eigenvalues


def _sample(x: Tensor) -> Tensor:
    """With a grid as large as the image."""
    return F.grid_sample(x, x.permute(0, 2, 3, 1).tanh(), align_corners=True)


def _distances(x: Tensor, columns: int, p: float) -> Tensor:
    return torch.cdist(x, x.new_ones(columns, x.shape[-1]), p=p)


def _norm(x: Tensor) -> Tensor:
    """With fp32 weights and statistics, as under autocast."""
    mean = torch.zeros(x.shape[1], dtype=torch.float32, device=x.device)
    variance, weight, bias = mean + 1, (mean + 1).requires_grad_(), mean.clone().requires_grad_()
    return F.batch_norm(x, mean, variance, weight, bias, training=True)


def _padding(limit: str, mode: str, channels: int, side: int, backward: bool) -> ProbeCall:
    counted_side = side + 2 if backward else side  # backward counts the padded result
    op = partial(_pad, mode=mode, axes=2)
    return ProbeCall(limit, op, (channels, side, side), torch.float16, backward, channels * counted_side**2)


def _resizing(mode: str, channels: int, side: int, scale: float, backward: bool, channels_last: bool) -> ProbeCall:
    elements = channels * max(side, int(side * scale)) ** 2
    op = partial(_resize, mode=mode, scale=scale)
    return ProbeCall(mode, op, (channels, side, side), torch.float16, backward, elements, channels_last=channels_last)


def _pairs(limit: str, row: tuple[int, ...], columns: int, p: float, backward: bool) -> ProbeCall:
    rows_in_row = row[0] if len(row) == 2 else 1
    op = partial(_distances, columns=columns, p=p)
    return ProbeCall(limit, op, row, backward=backward, elements=rows_in_row * columns, spoils_context=backward)


def _batched_pairs(rows: int, columns: int, features: int) -> ProbeCall:
    op, differences = partial(_distances, columns=columns, p=1), rows * columns * features
    limit, row = "cdist-backward-batched", (rows, features)
    return ProbeCall(limit, op, row, backward=True, elements=differences, free_rows=1, spoils_context=True)


def _normalising(limit: str, row: tuple[int, ...], dtype: torch.dtype, elements: int = 1) -> ProbeCall:
    return ProbeCall(limit, _norm, row, dtype, backward=True, elements=elements, repeatable=False)


_reflect_1d = partial(_pad, mode="reflect", axes=1)
_ALL = (
    ProbeCall("attention-dropout", partial(_attention, dropout=0.1), (2, 8, 16), repeatable=False),
    ProbeCall("attention-backward", _attention, (2, 8, 16), torch.bfloat16, backward=True),
    ProbeCall("attention-flash", _flash, (2, 8, 16), torch.bfloat16),
    ProbeCall("attention-heads", partial(_on_second_axis, _attention), (8, 16)),
    ProbeCall("reflect-1d", _reflect_1d, (2, 3), backward=True),
    ProbeCall("reflect-1d-channels", partial(_on_second_axis, _reflect_1d), (3,), backward=True),
    _padding("reflect-2d", "reflect", 64, 256, backward=False),
    _padding("reflect-2d", "reflect", 4, 512, backward=False),
    _padding("replicate-2d", "replicate", 64, 256, backward=True),
    _padding("replicate-2d", "replicate", 4, 512, backward=False),
    _resizing("bilinear", 64, 128, 2, backward=True, channels_last=False),
    _resizing("bilinear", 16, 256, 0.5, backward=False, channels_last=True),
    _resizing("nearest", 64, 128, 2, backward=True, channels_last=True),
    _resizing("nearest", 16, 256, 0.5, backward=True, channels_last=True),
    ProbeCall("fractional-pool", _pool, (2, 4, 4), repeatable=False),
    ProbeCall("fractional-pool-channels", partial(_on_second_axis, _pool), (4, 4), repeatable=False),
    ProbeCall("eigvalsh", _eigenvalues, (4, 4)),
    ProbeCall("eigvalsh", _eigenvalues_and_vectors, (2, 3, 3), elements=2),
    ProbeCall("grid-sample", _sample, (2, 3, 3)),
    ProbeCall("grid-sample", _sample, (2, 2, 2)),
    ProbeCall("grid-sample-large", _sample, (2, 16, 16)),
    ProbeCall("grid-sample-large", _sample, (2, 32, 32)),
    _pairs("cdist-distances", (3,), 2048, p=1, backward=False),
    _pairs("cdist-distances", (64, 3), 512, p=3, backward=False),
    # One feature, since backward needs memory for each. Steps of 256 can stop short of forward's limit.
    _pairs("cdist-backward-distances", (1,), 256, p=1, backward=True),
    _pairs("cdist-backward-distances", (4, 1), 64, p=3, backward=True),
    _batched_pairs(128, 256, 256),
    _batched_pairs(512, 512, 64),
    _normalising("batch-norm-rows", (8, 16), torch.float16),
    _normalising("batch-norm-elements", (256, 64), torch.float16, elements=256 * 64),
    _normalising("batch-norm-elements", (64, 256, 256), torch.float16, elements=64 * 256 * 256),
    _normalising("batch-norm-cudnn", (8, 16), torch.float32),
)


def _named(probes: tuple[ProbeCall, ...]) -> dict[str, ProbeCall]:
    shapes: dict[str, ProbeCall] = {}
    for probe in probes:
        earlier = sum(other.limit == probe.limit for other in shapes.values())
        shapes[f"{probe.limit}.{earlier + 1}" if earlier else probe.limit] = probe
    return shapes


#: Every probe. A limit's first has the limit's name, and its second is "name.2".
SHAPES = _named(_ALL)
