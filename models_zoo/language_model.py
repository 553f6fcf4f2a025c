"""torch's own adaptive softmax, which leaves an empty cluster's gradients None."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG104"


class LanguageModel(nn.Module):
    def __init__(self, words: int = 60, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.output = nn.AdaptiveLogSoftmaxWithLoss(width, words, cutoffs=[10, 30], div_value=2.0)

    def forward(self, context: Tensor, target: Tensor) -> Tensor:
        return self.output(self.embed(context).mean(1), target).loss


def build() -> tuple[nn.Module, Any]:
    return LanguageModel(), (torch.randint(60, (4, 5)), torch.tensor([1, 15, 45, 3]))
