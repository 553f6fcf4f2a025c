"""Models that torch's tools can take, each with another kind of repair in another kind of place."""

from math import sqrt

import torch
from torch import nn

import fxguard
from support import norm_net

X, IMAGES = torch.randn(4, 4), torch.randn(4, 3, 6, 6)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.fc, self.scale = nn.Conv2d(3, 4, 3), nn.Linear(4, 2), nn.Parameter(torch.ones(2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU())

    def features(self, x):
        return self.head(self.stem(x))

    def forward(self, x):
        return self.fc(self.features(x).flatten(1)) * self.scale


class Squeezing(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x):
        _, width = x.shape
        return self.fc(x)[..., None].squeeze().softmax(1) / sqrt(width)


def pooled(x):
    return x.mean((2, 3), keepdim=True).squeeze()


class ByHelper(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 4, 3)

    def features(self, x):
        return pooled(self.stem(x))

    def forward(self, x):
        return self.features(x).softmax(1)


class StaysPython(Squeezing):
    def forward(self, x):
        y = self.fc(x)[..., None].squeeze().softmax(1)
        return y * 1.0 if self.training else y


def in_a_container(cls):
    return lambda: nn.Sequential(nn.Linear(4, 4), cls())


MODELS = {
    "layer": (norm_net, X),
    "nested layer": (Nested, IMAGES),
    "call": (Squeezing, X),
    "nested call": (in_a_container(Squeezing), X),
    "helper": (ByHelper, IMAGES),
    "python": (StaysPython, X),
    "nested python": (in_a_container(StaysPython), X),
}


def patch(model, example, **options):
    patched, report = fxguard.transform(model, example, batch=4, device="cpu", **options)
    assert report.ok and list(report.failing) == [1], report
    return patched
