"""A policy loss that standardises its advantages over the batch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG302"


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = nn.Linear(4, 2)

    def forward(self, state: Tensor, advantage: Tensor) -> Tensor:
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        return -(self.actor(state).log_softmax(1)[:, 0] * advantage).mean()


def build() -> tuple[nn.Module, Any]:
    return Policy(), (torch.randn(4, 4), torch.randn(4))
