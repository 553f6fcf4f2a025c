"""Blocks that are written by hand, each with what it means. They reach faults that raise nothing, and the repairs."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH = 6


class Block(nn.Module):
    """`right` is what the block means at every size, and `mended` switches to it."""

    repairable, reads_kind, mended = True, False, False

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
    reads_kind = True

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

    reads_kind, repairable = True, False

    def written(self, x, kind):
        return x + self.fc(x)[kind == 1].square().mean().tanh()

    def right(self, x, kind):
        return self.written(x, kind) if (kind == 1).any() else x


class EmptyView(Block):
    reads_kind = True

    def written(self, x, kind):
        index = (kind == 0).nonzero().flatten()
        return x.index_add(0, index, self.fc(x[index].view(index.size(0), -1)))

    def right(self, x, kind):
        return x + self.fc(x) * (kind == 0)[:, None]


class OneHit(Block):
    reads_kind = True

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


class AcrossSamples(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x).softmax(0)

    def right(self, x, kind):
        return x + self.fc(x).softmax(1) if len(x) > 1 else self.written(x, kind)


class PooledByAllWeights(Block):
    repairable = False

    def written(self, x, kind):
        return x + (self.fc(x)[:, :2].softmax(1) @ x.view(-1, 2, 3)).sum(1).repeat(1, 2)

    def right(self, x, kind):
        return x + (self.fc(x)[:, None, :2].softmax(2) @ x.view(-1, 2, 3)).sum(1).repeat(1, 2)


class Expanded(Block):
    repairable = False

    def written(self, x, kind):
        return (x.view(-1, 3, 2) * self.fc(x)[:, :2].expand(len(x), 3, 2)).flatten(1)

    def right(self, x, kind):
        return (x.view(-1, 3, 2) * self.fc(x)[:, None, :2]).flatten(1)


class WrongStride(Block):
    repairable = False

    def picked(self, x, stride):
        return x + self.fc(x).flatten()[torch.arange(len(x)) * stride + 1, None]

    def written(self, x, kind):
        return self.picked(x, self.n)

    def right(self, x, kind):
        return self.picked(x, WIDTH)


class WeightedColumn(Block):
    repairable = False

    def written(self, x, kind):
        return x + ((self.fc(x)[:, :1] - x[:, 0].unsqueeze(1)).square() * x[:, 1]).mean().sin()

    def right(self, x, kind):
        return x + ((self.fc(x)[:, 0] - x[:, 0]).square() * x[:, 1]).mean().sin()


class OneRow(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x).view(1, -1).softmax(1).view_as(x)

    def right(self, x, kind):
        return x + self.fc(x).softmax(1)


class LeftSorted(Block):
    repairable = False

    def written(self, x, kind):
        return x + self.fc(x[x[:, 0].argsort()]).tanh()

    def right(self, x, kind):
        return x + self.fc(x).tanh()


class SortedAndPutBack(Block):
    def written(self, x, kind):
        order = x[:, 0].argsort()
        return x + self.fc(x[order]).tanh()[order.argsort()]


class ShiftedNegatives(Block):
    def written(self, x, kind):
        return x + (self.fc(x) * x.roll(1, 0)).tanh()


class Truncated(Block):
    repairable = False

    def written(self, x, kind):
        return self.fc(x)[: 10 * self.n].tanh()

    def right(self, x, kind):
        return self.fc(x).tanh()


HEALTHY = [Dense, FeatureStatistics, Pairwise, SpatialNorm, GuardedSelection, NamedSqueeze]
#: Mixing behind a deliberate mixer is not judged, so these have models of their own.
MIXING = [PooledByAllWeights, Expanded, WrongStride, WeightedColumn, OneRow, LeftSorted]
DELIBERATE = [ShiftedNegatives, Pairwise]
APART = [Dense, FeatureStatistics, NamedSqueeze, SortedAndPutBack]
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
    AcrossSamples,
    Truncated,
]
