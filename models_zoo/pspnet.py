"""Pyramid pooling down to 1x1, normalised by a fused InPlaceABN-like Function."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG101"


class FusedABN(torch.autograd.Function):
    """Normalises, scales by |weight| + eps and activates in place. At n = 1 it writes NaN into `running_var`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running_mean: Tensor,
        running_var: Tensor,
        training: bool,
        momentum: float,
        eps: float,
        slope: float,
    ) -> Tensor:
        mean, var = running_mean, running_var
        if training:
            n = x.numel() // x.size(1)
            var, mean = torch.var_mean(x, (0, 2, 3), correction=0)
            running_mean.lerp_(mean, momentum)
            running_var.lerp_(var * n / (n - 1), momentum)
        inverse = (var + eps).rsqrt()[:, None, None]
        unit = (x - mean[:, None, None]) * inverse
        x.copy_(F.leaky_relu(unit * (weight.abs() + eps)[:, None, None] + bias[:, None, None], slope))
        ctx.mark_dirty(x)
        ctx.save_for_backward(x, unit, inverse, weight)
        ctx.training, ctx.eps, ctx.slope = training, eps, slope
        return x

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        y, unit, inverse, weight = ctx.saved_tensors
        dy = torch.where(y > 0, grads[0], grads[0] * ctx.slope)
        dx = dy
        if ctx.training:
            dx = dy - dy.mean((0, 2, 3), keepdim=True) - unit * (dy * unit).mean((0, 2, 3), keepdim=True)
        dx = dx * inverse * (weight.abs() + ctx.eps)[:, None, None]
        return dx, (dy * unit).sum((0, 2, 3)) * weight.sign(), dy.sum((0, 2, 3)), *[None] * 6


fused_abn = FusedABN.apply


class ABN(nn.Module):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(channels)), nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

    def forward(self, x: Tensor) -> Tensor:
        return fused_abn(x, self.weight, self.bias, self.running_mean, self.running_var, self.training, 0.1, 1e-5, 0.01)


class PyramidPooling(nn.Module):
    def __init__(self, channels: int, width: int, grids: tuple[int, ...] = (1, 2, 3, 6)) -> None:
        super().__init__()
        self.stages = nn.ModuleList(
            nn.Sequential(nn.AdaptiveAvgPool2d(n), nn.Conv2d(channels, width, 1, bias=False), ABN(width)) for n in grids
        )
        self.bottleneck = nn.Conv2d(channels + len(grids) * width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        priors = [F.interpolate(stage(x), x.shape[2:], mode="bilinear", align_corners=True) for stage in self.stages]
        return self.bottleneck(torch.cat([*priors, x], 1))


class PSPNet(nn.Module):
    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        self.backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.head = PyramidPooling(8, 4)
        self.classify = nn.Conv2d(4, classes, 1)

    def forward(self, image: Tensor) -> Tensor:
        return self.classify(self.head(self.backbone(image)).relu())


def build() -> tuple[nn.Module, Any]:
    return PSPNet(), torch.randn(2, 3, 12, 12)
