"""Give a row other values where moving it toward the mean changes nothing, as for token ids or a row of zeros."""

from __future__ import annotations

import torch
from torch import Tensor

_NOISE = 0.25


def perturbed(rows: Tensor) -> Tensor:
    """Return rows whose values are far from these.

    Whole numbers only shrink, so they stay within any table that they index. Values from 0 to 1 stay there too.
    """
    if rows.dtype == torch.bool or rows.is_complex():
        return rows
    draws = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(rows.device)
    if rows.is_floating_point():
        return rows / 2 + (_NOISE * draws).to(rows.dtype)
    return torch.where((draws < 0.5) & (rows > 0), rows // 2, rows)
