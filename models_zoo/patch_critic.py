"""A GAN's critic with InstanceNorm after its strides, which a small image reaches as one pixel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG315"
OPTIONS = {"axes": {"side": range(1, 33)}, "dims": "batch _ side side"}


class PatchCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.LeakyReLU(0.2), nn.Conv2d(4, 4, 3, 2, 1))
        self.norm, self.score = nn.InstanceNorm2d(4), nn.Conv2d(4, 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.score(self.norm(self.down(image)))


def build() -> tuple[nn.Module, Any]:
    return PatchCritic(), (torch.randn(2, 3, 16, 16),)
