"""A digit classifier that flattens its feature map, and so takes one image size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG317"
OPTIONS = {"axes": {"side": range(8, 41)}, "dims": "batch _ side side"}


class LeNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 5), nn.ReLU(), nn.MaxPool2d(2))
        self.classify = nn.Linear(2 * 12 * 12, 10)

    def forward(self, image: Tensor) -> Tensor:
        return self.classify(self.features(image).flatten(1))


def build() -> tuple[nn.Module, Any]:
    return LeNet(), (torch.randn(2, 1, 28, 28),)
