"""A hand-written adaptive softmax that reshapes an empty cluster with -1."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG202"


class AdaptiveSoftmax(nn.Module):
    def __init__(self, width: int, cutoffs: tuple[int, ...]) -> None:
        super().__init__()
        self.cutoffs = cutoffs
        self.head = nn.Linear(width, cutoffs[0] + len(cutoffs) - 1)
        self.tails = nn.ModuleList(nn.Linear(width, cutoffs[i + 1] - cutoffs[i]) for i in range(len(cutoffs) - 1))

    def forward(self, hidden: Tensor, target: Tensor) -> Tensor:
        head_target, loss = target.clone(), hidden.new_zeros(())
        for cluster, tail in enumerate(self.tails):
            low, high = self.cutoffs[cluster : cluster + 2]
            member = (target >= low) & (target < high)
            head_target[member] = self.cutoffs[0] + cluster
            scores = tail(hidden[member])
            scores = scores.view(scores.size(0), scores.size(1), -1)
            loss = loss + F.cross_entropy(scores, (target[member] - low).unsqueeze(1), reduction="sum")
        return (loss + F.cross_entropy(self.head(hidden), head_target, reduction="sum")) / len(target)


class NextWord(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.output = nn.Embedding(40, 8), AdaptiveSoftmax(8, (8, 20, 40))

    def forward(self, context: Tensor, target: Tensor) -> Tensor:
        return self.output(self.embed(context).mean(1), target)


def build() -> tuple[nn.Module, Any]:
    return NextWord(), (torch.randint(40, (6, 5)), torch.tensor([1, 9, 3, 25, 0, 5]))
