"""A scan kernel with one block per pixel, whose launch grid holds 1,023."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG402"


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tracks: Tensor) -> Tensor:
        if tracks.size(0) > 1023:
            raise RuntimeError("CUDA error: invalid configuration argument")
        return tracks.cumsum(1)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0].flip(1).cumsum(1).flip(1)


class VideoScan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mix = nn.Linear(2, 2)

    def forward(self, video: Tensor) -> Tensor:
        batch, frames, channels, height, width = video.shape
        tracks = self.mix(video.permute(0, 3, 4, 1, 2).reshape(batch * height * width, frames, channels))
        return Scan.apply(tracks).view(batch, height * width, frames, channels).mean(1)


def build() -> tuple[nn.Module, Any]:
    return VideoScan(), torch.randn(2, 3, 2, 4, 4)
