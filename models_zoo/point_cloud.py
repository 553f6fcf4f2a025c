"""A BatchNorm1d wrapper over (points, neighbours, channels), and over one row per cloud."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG101"
OPTIONS = {"target": "cuda"}


class PointBatchNorm(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return self.norm(x.transpose(1, 2).contiguous()).transpose(1, 2)
        return self.norm(x)


class PointClassifier(nn.Module):
    def __init__(self, width: int = 4, neighbours: int = 4, classes: int = 5) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.local = nn.Sequential(nn.Linear(3, width), PointBatchNorm(width), nn.Tanh())
        self.head = nn.Sequential(nn.Linear(width, width), PointBatchNorm(width), nn.Tanh(), nn.Linear(width, classes))

    def forward(self, clouds: Tensor) -> Tensor:
        # The points are sorted along a curve, so a point's neighbours are the ones that follow it.
        near = torch.stack([clouds.roll(-k - 1, 1) - clouds for k in range(self.neighbours)], 2)
        features = self.local(near.flatten(0, 1)).mean(1)
        return self.head(features.view(clouds.size(0), clouds.size(1), -1).amax(1))


def build() -> tuple[nn.Module, Any]:
    return PointClassifier(), torch.randn(2, 512, 3)
