"""Windowed attention folds 1,024 windows per image into the batch, past CUDA's 65,535 rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG401"
OPTIONS = {"target": "cuda"}


class WindowAttention(nn.Module):
    def __init__(self, width: int = 8, window: int = 2) -> None:
        super().__init__()
        self.window = window
        self.embed = nn.Linear(1, width)
        self.block = nn.TransformerEncoderLayer(width, 1, width, dropout=0.1, activation="gelu", batch_first=True)
        self.head = nn.Linear(width, 3)

    def forward(self, image: Tensor) -> Tensor:
        batch, _, height, width = image.shape
        n = self.window
        windows = image.view(batch, height // n, n, width // n, n).transpose(2, 3).reshape(-1, n * n, 1)
        tokens = self.block(self.embed(windows))
        return self.head(tokens.view(batch, height * width, -1).mean(1))


def build() -> tuple[nn.Module, Any]:
    return WindowAttention(), torch.randn(2, 1, 64, 64)
