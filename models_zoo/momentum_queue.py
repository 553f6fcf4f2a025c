"""A contrastive encoder with MoCo's queue of negatives, whose length the batch size must divide."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG311"


class MomentumQueue(nn.Module):
    queue: Tensor
    cursor: Tensor

    def __init__(self, length: int = 96) -> None:
        super().__init__()
        self.encode = nn.Linear(4, 6)
        self.register_buffer("queue", F.normalize(torch.randn(length, 6)))
        self.register_buffer("cursor", torch.zeros(1, dtype=torch.long))

    def forward(self, view: Tensor, other_view: Tensor) -> Tensor:
        query, key = F.normalize(self.encode(view)), F.normalize(self.encode(other_view)).detach()
        logits = torch.cat([(query * key).sum(1, keepdim=True), query @ self.queue.clone().T], 1)
        start = int(self.cursor)
        self.queue[start : start + len(key)] = key
        self.cursor[0] = (start + len(key)) % len(self.queue)
        return logits


def build() -> tuple[nn.Module, Any]:
    return MomentumQueue(), (torch.randn(8, 4), torch.randn(8, 4))
