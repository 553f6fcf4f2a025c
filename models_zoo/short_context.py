"""A text encoder that has learnt 48 positions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG313"
OPTIONS = {"axes": {"length": range(1, 65)}, "dims": "batch length"}


class TextEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(20, 4), nn.Embedding(48, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return (self.words(tokens) + self.places(places)).mean(1)


def build() -> tuple[nn.Module, Any]:
    return TextEncoder(), (torch.randint(20, (2, 12)),)
