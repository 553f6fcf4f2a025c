"""An LSTM whose initial state is made for the configured batch size."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG301"


class Tagger(nn.Module):
    def __init__(self, batch_size: int = 8) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.lstm, self.tags = nn.LSTM(4, 6, batch_first=True), nn.Linear(6, 3)

    def forward(self, words: Tensor) -> Tensor:
        state = words.new_zeros(1, self.batch_size, 6)
        return self.tags(self.lstm(words, (state, state))[0])


def build() -> tuple[nn.Module, Any]:
    return Tagger(), torch.randn(8, 5, 4)
