"""An early-exit network that finds its unsure rows with nonzero().squeeze()."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG203"


class EarlyExit(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.shallow, self.deep = nn.Linear(5, 3), nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 3))

    def forward(self, x: Tensor, unsure: Tensor) -> Tensor:
        scores = self.shallow(x)
        rows = unsure.nonzero().squeeze()
        if len(rows):
            scores = scores.index_copy(0, rows, self.deep(x[rows]))
        return scores


def build() -> tuple[nn.Module, Any]:
    return EarlyExit(), (torch.randn(4, 5), torch.tensor([True, True, False, False]))
