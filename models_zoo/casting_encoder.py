"""An encoder on two replicas that casts its input to the type of its first parameter."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG310"
OPTIONS = {"replicas": 2}


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x.to(next(self.parameters()).dtype))


def build() -> tuple[nn.Module, Any]:
    return Encoder(), torch.randn(4, 6)
