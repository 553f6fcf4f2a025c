"""A deformable convolution behind a Function with im2col_step=64; it fails at 117."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG102"


def deform(x: Tensor, offset: Tensor, weight: Tensor) -> Tensor:
    """A 3x3 convolution with padding 1, each of whose taps is moved by a (dy, dx) from `offset`."""
    rows, _, height, width = x.shape
    ys, xs = (torch.arange(n, dtype=x.dtype, device=x.device) for n in (height, width))
    taps = torch.arange(9, device=x.device)[:, None, None]
    y, x_ = offset[:, 0::2] + ys[:, None] + (taps // 3 - 1), offset[:, 1::2] + xs + (taps % 3 - 1)
    grid = torch.stack([2 * x_ / (width - 1) - 1, 2 * y / (height - 1) - 1], -1).view(rows, 9, height * width, 2)
    columns = F.grid_sample(x, grid.to(x.dtype), align_corners=True).flatten(1, 2)
    return (weight.flatten(1) @ columns).view(rows, -1, height, width)


def _step(rows: int, im2col_step: int) -> int:
    step = min(rows, im2col_step)
    if rows % step:
        raise RuntimeError(f"batch({rows}) must divide im2col_step({step})")
    return step


class DeformConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offset: Tensor, weight: Tensor, im2col_step: int) -> Tensor:
        ctx.step = _step(x.size(0), im2col_step)
        ctx.save_for_backward(x, offset, weight)
        return torch.cat([deform(a, b, weight) for a, b in zip(x.split(ctx.step), offset.split(ctx.step), strict=True)])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach().requires_grad_() for tensor in ctx.saved_tensors]
        with torch.enable_grad():
            return *torch.autograd.grad(deform(*inputs), inputs, grads), None


class DeformConvPack(nn.Module):
    def __init__(self, channels: int, width: int, im2col_step: int = 64) -> None:
        super().__init__()
        self.im2col_step = im2col_step
        self.conv_offset = nn.Conv2d(channels, 18, 3, padding=1)
        self.weight = nn.Parameter(torch.randn(width, channels, 3, 3) * 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return DeformConvFunction.apply(x, self.conv_offset(x), self.weight, self.im2col_step)


def build() -> tuple[nn.Module, Any]:
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), DeformConvPack(3, 4), nn.Flatten(), nn.Linear(64, 10))
    return model, torch.randn(4, 1, 6, 6)
