"""A stack of strided convolutions over audio, which a short clip does not fill."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG314"
OPTIONS = {"axes": {"length": range(1, 65)}, "dims": "batch _ length"}


class KeywordSpotter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.frames = nn.Sequential(nn.Conv1d(1, 4, 10, stride=5), nn.GELU(), nn.Conv1d(4, 4, 3, stride=2))

    def forward(self, wave: Tensor) -> Tensor:
        return self.frames(wave).amax(2)


def build() -> tuple[nn.Module, Any]:
    return KeywordSpotter(), (torch.randn(2, 1, 40),)
