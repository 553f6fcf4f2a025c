"""An audio codec that returns fewer samples than it was given, unless they fill its frames of 6."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG316"
OPTIONS = {"axes": {"length": range(6, 65)}, "dims": "batch _ length"}


class Vocoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, 4, 6, stride=6), nn.ConvTranspose1d(4, 1, 6, stride=6)

    def forward(self, wave: Tensor) -> Tensor:
        return self.decode(self.encode(wave).tanh())


def build() -> tuple[nn.Module, Any]:
    return Vocoder(), (torch.randn(2, 1, 24),)
