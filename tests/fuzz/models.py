"""Compose a seeded model from blocks, in containers that call them in different ways."""

import copy
import random

import torch
from torch import nn

from .blocks import APART, DELIBERATE, FAULTY, HEALTHY, MIXING, WIDTH, Block
from .drawn import Drawn

#: Each gives the `kind` of row i. The first is the example's, and the others are what else a batch could hold.
MIXES = (lambda i: i % 3 < 2, lambda i: i < 0, lambda i: i >= 0, lambda i: i == 0, lambda i: i > 0)


class Chain(nn.Module):
    def __init__(self, parts):
        super().__init__()
        self.parts = nn.ModuleList(parts)

    def forward(self, x, kind):
        for part in self.parts:
            x = part(x, kind)
        return x


class ByKeyword(Chain):
    def forward(self, x, kind):
        for part in self.parts:
            x = part(kind=kind, x=x)
        return x


def run_all(parts, x, kind):
    return run_all(parts[1:], parts[0](x, kind), kind) if parts else x


class ByHelper(Chain):
    def forward(self, x, kind):
        return run_all(list(self.parts), x, kind)


class ByControlFlow(Chain):
    def forward(self, x, kind, scale=None):
        if x.dim() == 2 and not (kind < 0).any():
            x = super().forward(x, kind)
        return x if scale is None else x * scale


def compose(rng, drawn_share, depth=0):
    if depth and (depth > 2 or rng.random() < 0.75):
        if rng.random() < drawn_share:
            return Drawn(rng)
        return rng.choice(FAULTY if rng.random() < 0.45 else HEALTHY)(rng)
    parts = [compose(rng, drawn_share, depth + 1) for _ in range(rng.randint(1, 3))]
    return rng.choice([Chain, ByKeyword, ByHelper, ByControlFlow])(parts)


def candidates(seed, drawn_share):
    """Models without end, each with the generator that goes on to choose its options."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        yield compose(rng, drawn_share).double().train(rng.random() < 0.7), rng


def mixing(seed):
    """One block that mixes samples by mistake, or on purpose, among some that keep them apart."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = MIXING + DELIBERATE
    parts = [rng.choice(APART)(rng) for _ in range(rng.randint(0, 3))]
    parts.insert(rng.randint(0, len(parts)), kinds[seed % len(kinds)](rng))
    return rng.choice([Chain, ByKeyword, ByHelper, ByControlFlow])(parts).double().train(rng.random() < 0.5)


def inputs(size, mix=MIXES[0]):
    x = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return x, mix(torch.arange(size)).long()


def blocks(model):
    return [module for module in model.modules() if isinstance(module, Block)]


def mended(model, which=lambda block: True):
    twin = copy.deepcopy(model)
    for block in filter(which, blocks(twin)):
        block.mended = True
    return twin
