"""A GAN discriminator with minibatch standard deviation in groups of four."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG303"


class Discriminator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features, self.score = nn.Conv2d(3, 4, 3), nn.Linear(4 * 2 * 2 + 1, 1)

    def forward(self, image: Tensor) -> Tensor:
        maps = self.features(image).flatten(1)
        group = min(maps.size(0), 4)
        deviation = (maps.view(group, -1, maps.size(1)).var(0, correction=0) + 1e-4).sqrt().mean(1, keepdim=True)
        return self.score(torch.cat([maps, deviation.repeat(group, 1)], 1))


def build() -> tuple[nn.Module, Any]:
    return Discriminator(), torch.randn(4, 3, 4, 4)
