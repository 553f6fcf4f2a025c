"""A mixture of experts that flattens each expert's tokens with view(n, -1)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

CODE = "FXG202"


class Experts(nn.Module):
    def __init__(self, count: int = 3) -> None:
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 4) for _ in range(count))

    def forward(self, patches: Tensor, route: Tensor) -> Tensor:
        out = patches.new_zeros(len(patches), 4)
        for number, expert in enumerate(self.experts):
            tokens = patches[route == number]
            out[route == number] = expert(tokens.view(len(tokens), -1)).to(out.dtype)
        return out


def build() -> tuple[nn.Module, Any]:
    return Experts(), (torch.randn(6, 2, 3), torch.tensor([0, 1, 2, 0, 1, 2]))
