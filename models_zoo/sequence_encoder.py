"""A GRU encoder that returns its state with the batch on axis 1, to DataParallel."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG306"
OPTIONS = {"replicas": 2}


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru = nn.GRU(4, 6, batch_first=True)

    def forward(self, words: Tensor) -> tuple[Tensor, Tensor]:
        steps, state = self.gru(words)
        return steps, state


def build() -> tuple[nn.Module, Any]:
    return Encoder(), torch.randn(4, 5, 4)
