"""Online hard example mining that keeps the six largest losses of the batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG304"


class HardMining(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.predict = nn.Linear(4, 2)

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        losses = (self.predict(x) - target).square().sum(1)
        return losses.topk(6).values.mean()


def build() -> tuple[nn.Module, Any]:
    return HardMining(), (torch.randn(8, 4), torch.randn(8, 2))
