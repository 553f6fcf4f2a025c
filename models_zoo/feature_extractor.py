"""An encoder on four replicas that takes a flag by keyword, so that a short batch leaves a replica with no rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG307"
OPTIONS = {"replicas": 4, "example_kwargs": {"features": True}}


class Encoder(nn.Module):
    def __init__(self, width: int = 8, classes: int = 3) -> None:
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(6, width), nn.ReLU()), nn.Linear(width, classes)

    def forward(self, x: Tensor, features: bool = False) -> Tensor:
        hidden = self.body(x)
        return hidden if features else self.head(hidden)


def build() -> tuple[nn.Module, Any]:
    return Encoder(), torch.randn(8, 6)
