"""A text classifier whose LSTM was built without `batch_first`, so that it steps from review to review."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG308"


class Sentiment(nn.Module):
    def __init__(self, words: int = 50, width: int = 8) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.lstm = nn.LSTM(width, width)
        self.head = nn.Linear(width, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.lstm(self.embed(tokens))
        return self.head(states[:, -1])


def build() -> tuple[nn.Module, Any]:
    return Sentiment(), torch.randint(50, (4, 7))
