"""Triangle normals from torch.cross with no dim."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CODE = "FXG204"


class FaceNormals(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.decode = nn.Linear(4, 9)

    def forward(self, code: Tensor) -> Tensor:
        a, b, c = self.decode(code).split(3, dim=1)
        return F.normalize(torch.cross(b - a, c - a), dim=1)


def build() -> tuple[nn.Module, Any]:
    return FaceNormals(), torch.randn(4, 4)
