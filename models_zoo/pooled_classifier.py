"""A classifier that drops its pooled axes with a bare squeeze()."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG201"


class PooledClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
        self.fc = nn.Linear(8, 4)

    def forward(self, image: Tensor) -> Tensor:
        return self.fc(self.features(image).squeeze()).softmax(dim=1)


def build() -> tuple[nn.Module, Any]:
    return PooledClassifier(), torch.randn(4, 3, 6, 6)
