"""A U-Net of three levels, whose skips match only at multiples of 8."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG312"
OPTIONS = {"axes": {"side": range(8, 65)}, "dims": "batch _ side side"}


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(2, 2, 3, padding=1) for _ in range(3))
        self.up = nn.ModuleList(nn.Conv2d(4, 2, 1) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for conv in self.down:
            skips.append(conv(x).relu())
            x = F.max_pool2d(skips[-1], 2)
        for conv, skip in zip(self.up, reversed(skips), strict=True):
            x = conv(torch.cat([skip, F.interpolate(x, scale_factor=2)], 1))
        return x


def build() -> tuple[nn.Module, Any]:
    return UNet(), (torch.randn(2, 2, 16, 16),)
