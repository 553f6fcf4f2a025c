"""Compose seeded random models from healthy and faulty blocks, and hold fxguard against running every size.

python tests/generator.py COUNT [FIRST_SEED]
"""

import copy
import random
import sys
import warnings

import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from support import same, step

SIZES, WIDTH = range(1, 13), 6


class Block(nn.Module):
    """`right` is what the block means at every size, and `mended` switches to it."""

    repairable, by_data, mended = True, False, False

    def __init__(self, rng):
        super().__init__()
        self.fc, self.n = nn.Linear(WIDTH, WIDTH), rng.choice([2, 3, 4, 5])

    def forward(self, x, kind):
        return self.right(x, kind) if self.mended else self.written(x, kind)

    def right(self, x, kind):
        return self.written(x, kind)


class Dense(Block):
    def written(self, x, kind):
        return x + self.fc(x).tanh()


class FeatureStatistics(Block):
    def written(self, x, kind):
        a, b = self.fc(x).chunk(2, dim=1)
        return x / (1 + x.std(1, keepdim=True)) + torch.cat([b, a], 1).topk(2).values.mean(1, keepdim=True)


class Pairwise(Block):
    def written(self, x, kind):
        score = self.fc(x).sum(1)
        return (score[:, None] - score).tanh() @ x / len(x) + x


class SpatialNorm(Block):
    def __init__(self, rng):
        super().__init__(rng)
        self.norm = nn.BatchNorm1d(2)

    def written(self, x, kind):
        return self.norm(self.fc(x).view(len(x), 2, 3)).flatten(1)


class GuardedSelection(Block):
    def written(self, x, kind):
        if (kind == 1).any():
            picked = x[kind == 1]
            return x + self.fc(picked.view(len(picked), -1)).mean()
        return x


class NamedSqueeze(Block):
    def written(self, x, kind):
        return torch.linalg.cross(x[:, :3], self.fc(x)[:, 3:, None].squeeze(-1)).repeat(1, 2).tanh() + x


class Norm(Block):
    def __init__(self, rng):
        super().__init__(rng)
        self.norm = nn.BatchNorm1d(WIDTH, eps=0.1)

    def written(self, x, kind):
        return self.norm(self.fc(x))

    def right(self, x, kind):
        norm = self.norm
        if len(x) > 1:
            return norm(self.fc(x))
        return (self.fc(x) - norm.running_mean) / (norm.running_var + norm.eps).sqrt() * norm.weight + norm.bias


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, n, fault):
        ctx.save_for_backward(x)
        ctx.bad = len(x) > n and len(x) % n
        if (fault == "step" and ctx.bad) or (fault == "limit" and len(x) > 2 * n):
            raise RuntimeError("refused")
        ctx.fault, y = fault, x.sin()
        if fault == "drop" and ctx.bad:
            y[len(x) // n * n :] = 0
        return y

    @staticmethod
    def backward(ctx, grad):
        if ctx.fault == "backward" and ctx.bad:
            raise RuntimeError("refused")
        return grad * ctx.saved_tensors[0].cos(), None, None


def launch(x, *, n, fault, apply=Kernel.apply):
    return apply(x, n, fault)


class Stepped(Block):
    def __init__(self, rng):
        super().__init__(rng)
        self.fault = rng.choice(["step", "limit", "drop", "backward"])

    def written(self, x, kind):
        return x + launch(self.fc(x), n=self.n, fault=self.fault)

    def right(self, x, kind):
        return x + self.fc(x).sin()


class BareSqueeze(Block):
    def written(self, x, kind):
        return x + F.softmax(self.fc(x)[:, :, None].squeeze(), dim=1)

    def right(self, x, kind):
        return x + F.softmax(self.fc(x), dim=1)


class BareCross(Block):
    def written(self, x, kind):
        return x + torch.cross(x[:, :3], self.fc(x)[:, 3:]).repeat(1, 2).tanh()

    def right(self, x, kind):
        return x + torch.linalg.cross(x[:, :3], self.fc(x)[:, 3:]).repeat(1, 2).tanh()


class EmptyMean(Block):
    """The mean is a feature, for which zero is only one choice."""

    by_data, repairable = True, False

    def written(self, x, kind):
        return x + self.fc(x)[kind == 1].square().mean().tanh()

    def right(self, x, kind):
        return self.written(x, kind) if (kind == 1).any() else x


class EmptyView(Block):
    by_data = True

    def written(self, x, kind):
        index = (kind == 0).nonzero().flatten()
        return x.index_add(0, index, self.fc(x[index].view(index.size(0), -1)))

    def right(self, x, kind):
        return x + self.fc(x) * (kind == 0)[:, None]


class OneHit(Block):
    by_data = True

    def written(self, x, kind):
        index = (kind == 1).nonzero().squeeze()
        return x.index_add(0, index, self.fc(x[index])) if len(index) else x

    def right(self, x, kind):
        return x + self.fc(x) * (kind == 1)[:, None]


class Deviation(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x).std(0)

    def right(self, x, kind):
        return self.written(x, kind) if len(x) > 1 else x


class Hardest(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x).sum(1).topk(self.n).values.mean()

    def right(self, x, kind):
        return x + self.fc(x).sum(1).topk(min(self.n, len(x))).values.mean()


class Grouped(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x).view(-1, self.n, WIDTH).amax(1).mean(0)

    def right(self, x, kind):
        return x if len(x) % self.n else self.written(x, kind)


class LosesRows(Block):
    repairable = False

    def written(self, x, kind):
        return x + (x + self.fc(x)[: len(x) // 2 * 2].sum(0).div(4)).sin()

    def right(self, x, kind):
        return x + (x + self.fc(x).sum(0).div(4)).sin()


class Fixed(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x.reshape(6, -1))

    def right(self, x, kind):
        return x + self.fc(x)


class Outer(Block):
    repairable = False

    def written(self, x, kind):
        return x + (self.fc(x).sum(1, keepdim=True) * x[:, 0]).sum(1, keepdim=True).sin()

    def right(self, x, kind):
        return x + (self.fc(x).sum(1) * x[:, 0])[:, None].sin()


HEALTHY = [Dense, FeatureStatistics, Pairwise, SpatialNorm, GuardedSelection, NamedSqueeze]
FAULTY = [
    Norm,
    Norm,
    Stepped,
    Stepped,
    BareSqueeze,
    BareCross,
    EmptyMean,
    EmptyView,
    OneHit,
    Deviation,
    Hardest,
    Grouped,
    LosesRows,
    Fixed,
    Outer,
]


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


def compose(rng, depth=0):
    if depth and (depth > 2 or rng.random() < 0.7):
        return rng.choice(FAULTY if rng.random() < 0.45 else HEALTHY)(rng)
    return rng.choice([Chain, ByKeyword, ByHelper, ByControlFlow])(
        [compose(rng, depth + 1) for _ in range(rng.randint(1, 3))]
    )


def inputs(size):
    x = torch.randn(size, WIDTH, generator=torch.Generator().manual_seed(size), dtype=torch.float64)
    return x, torch.tensor([1, 1, 0])[torch.arange(size) % 3]


def blocks(model):
    return [module for module in model.modules() if isinstance(module, Block)]


def mended(model, which):
    twin = copy.deepcopy(model)
    for block in filter(which, blocks(twin)):
        block.mended = True
    return twin


def wrong_sizes(model, right, sizes=SIZES):
    """Where the model raises, or differs from what it means."""
    wrong = set()
    for size in sizes:
        try:
            torch.testing.assert_close(
                step(model, inputs(size))[:2], step(right, inputs(size))[:2], rtol=1e-9, atol=1e-11
            )
        except Exception:
            wrong.add(size)
    return wrong


def runs(model, size):
    try:
        return all(t.isfinite().all() for t in step(model, inputs(size))[0])
    except Exception:
        return False


def build(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        model = compose(rng).double().train(rng.random() < 0.7)
        wrong = wrong_sizes(model, mended(model, lambda _: True))
        # The example must run and show both kinds of row. One that is right is preferred, as a user's would be.
        usable = sorted((size for size in SIZES[2:] if runs(model, size)), key=lambda size: size in wrong)
        if usable:
            return model, usable[0], wrong


def judge(seed):
    """Raises AssertionError unless fxguard says what running every size says, and repairs rightly."""
    model, size, wrong = build(seed)
    right = mended(model, lambda _: True)
    patched, report = fxguard.transform(
        model, inputs(size), batch=SIZES, mode="train" if model.training else "eval", device="cpu"
    )
    expected = set(SIZES) if any(block.by_data for block in blocks(model)) else wrong
    left = wrong_sizes(mended(model, lambda block: block.repairable), right)
    if any(block.by_data and not block.repairable for block in blocks(model)):
        left = set(SIZES)
    story = f"seed {seed}, example {size}, {[type(b).__name__ for b in blocks(model)]}\n{report}"
    assert set(report.failing) == expected, f"should fail at {sorted(expected)}: {story}"
    assert set(report.remaining) == left, f"should remain at {sorted(left)}: {story}"
    assert report.parity_holds and not report.undecided, story
    for size in set(SIZES) - left:
        same(step(copy.deepcopy(patched), inputs(size))[:2], step(right, inputs(size))[:2])
    return bool(expected)


def judge_widely(seed, sizes):
    """The same for `check` over many sizes, so that guards and patterns must speak for most. Gives the report."""
    model, size, _ = build(seed)
    for block in blocks(model):
        block.mended = block.by_data  # no choice of sizes could show that these fail at every one
    report = fxguard.check(model, inputs(size), batch=sizes, mode="train" if model.training else "eval", device="cpu")
    wrong = fxguard.SizeSet(wrong_sizes(model, mended(model, lambda _: True), sizes))
    story = f"seed {seed}, example {size}, {[type(b).__name__ for b in blocks(model)]}\n{report}"
    assert report.failing == wrong and not report.undecided, f"should fail at {wrong}: {story}"
    return report


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    count, first, faulty, missed = int(sys.argv[1]), int((sys.argv[2:] or [0])[0]), 0, []
    for seed in range(first, first + count):
        try:
            faulty += judge(seed)
        except Exception as error:
            missed.append(seed)
            print(f"WRONG {seed}: {type(error).__name__}: {error}\n", flush=True)
    print(f"{count - len(missed)} of {count} exact, {faulty} of them with faults; wrong: {missed}")
    sys.exit(bool(missed))
