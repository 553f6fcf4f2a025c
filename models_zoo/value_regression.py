"""A regression loss that subtracts (B,) returns from (B, 1) values."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG305"


class Critic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.value = nn.Linear(4, 1)

    def forward(self, state: Tensor, returns: Tensor) -> Tensor:
        return (self.value(state) - returns).square().mean()


def build() -> tuple[nn.Module, Any]:
    return Critic(), (torch.randn(4, 4), torch.randn(4))
