"""A recurrent cell that keeps a start state for 32 streams, and pairs the samples with them by `zip`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG309"


class StreamingCell(nn.Module):
    def __init__(self, streams: int = 32, width: int = 4) -> None:
        super().__init__()
        self.cell = nn.GRUCell(width, width)
        self.starts = nn.Parameter(torch.zeros(streams, width))

    def forward(self, frames: Tensor) -> Tensor:
        return torch.stack([self.cell(frame, start) for frame, start in zip(frames, self.starts, strict=False)])


def build() -> tuple[nn.Module, Any]:
    return StreamingCell(), torch.randn(4, 4)
