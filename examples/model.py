"""Repairs a model that would raise on a batch of one."""

import torch
from torch import nn

import fxguard

model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2))
patched, report = fxguard.transform(model, torch.randn(4, 8), batch=256)
patched(torch.randn(1, 8)).sum().backward()  # the original raises here
print(report)
