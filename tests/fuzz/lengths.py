"""Random models over (batch, WIDTH, length), and fxguard's verdict at each point held against an eager run."""

import itertools
import random
from dataclasses import dataclass
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard.engine.engine import Engine

from .blocks import WIDTH
from .drawn import Drawn
from .judge import ABOUT_INTENT, FRUGAL
from .oracle import outcome, prepared

BATCHES, LENGTHS = range(1, 6), range(1, 49)
EXAMPLE_LENGTHS = (24, 32, 48, 36, 16, 12)
DRAWN_SHARE = 0.15


class Step(nn.Module):
    """`body(step, x)`, with a number and layers that were drawn for it."""

    def __init__(self, name, body, n=None, **layers):
        super().__init__()
        self.name, self.body, self.n = name, body, n
        for key, layer in layers.items():
            setattr(self, key, layer)

    def forward(self, x):
        return self.body(self, x)

    def extra_repr(self):
        return f"{self.name} {self.n or ''}"


def convolution(rng):
    kernel, stride = rng.randint(1, 5), rng.randint(1, 3)
    return nn.Conv1d(WIDTH, WIDTH, kernel, stride, rng.randint(0, kernel // 2), dilation=rng.randint(1, 2))


def transposed(rng):
    kernel, stride = rng.randint(2, 4), rng.randint(1, 2)
    return nn.ConvTranspose1d(WIDTH, WIDTH, kernel, stride, rng.randint(0, 2), rng.randint(0, stride - 1))


def pooling(rng):
    kernel = rng.randint(2, 4)
    kind = rng.choice([nn.MaxPool1d, nn.AvgPool1d])
    return kind(kernel, rng.randint(1, kernel), rng.randint(0, kernel // 2), ceil_mode=rng.random() < 0.3)


def normalisation(rng):
    kinds = [nn.BatchNorm1d, nn.InstanceNorm1d, lambda width, eps: nn.GroupNorm(width, width, eps)]
    return rng.choice(kinds)(WIDTH, eps=0.1)


def skip(rng):
    def body(step, x):
        y = F.interpolate(step.down(x), scale_factor=step.n)
        return step.mix(torch.cat([x, y], 1)) if step.joins else x + y

    n = rng.randint(2, 4)
    down = nn.Conv1d(WIDTH, WIDTH, 3, n, 1) if rng.random() < 0.5 else nn.MaxPool1d(n)
    return Step("skip", body, n, down=down, mix=nn.Conv1d(2 * WIDTH, WIDTH, 1), joins=rng.random() < 0.5)


def positions(rng):
    bodies = {
        "lookup": lambda step, x: x + step.table(torch.arange(x.shape[2])).T,
        "offset lookup": lambda step, x: x + step.table(torch.arange(x.shape[2]) + 2).T,
        "slice": lambda step, x: x + step.table.weight[: x.shape[2]].T,
    }
    name, rows = rng.choice(list(bodies)), rng.randint(20, 45)
    return Step(name, bodies[name], rows, table=nn.Embedding(rows, WIDTH))


PLAIN = {
    "std": lambda step, x: x + x.std(2, keepdim=True),
    "std of both": lambda step, x: x + x.std((0, 2), keepdim=True),
    "differences": lambda step, x: x + (x[..., step.n :] - x[..., : -step.n]).mean(2, keepdim=True),
    "topk": lambda step, x: x + x.topk(step.n).values.mean(2, keepdim=True),
    "windows": lambda step, x: x.reshape(len(x), WIDTH, -1, step.n).mean(3),
    "windows of both": lambda step, x: x + x.transpose(0, 1).reshape(WIDTH, -1, step.n).mean((1, 2))[:, None],
    "unfold": lambda step, x: x.unfold(2, step.n, 2).mean(3),
    "reflect": lambda step, x: F.pad(x, (step.n, 1), mode="reflect"),
    "pad to a multiple": lambda step, x: F.pad(x, (0, -x.shape[2] % step.n), value=0.5),
    "squeeze": lambda step, x: x + x[:, :1].squeeze().flip(1)[:, None],
    "branch": lambda step, x: x[..., : 4 * step.n].tanh() if x.shape[2] > 6 * step.n else x,
    "attention": lambda step, x: x @ (x.transpose(1, 2) @ x).softmax(2),
    "reads its data": lambda step, x: x * (1 + (x.abs().max().item() < 0)),
}


def drawn(rng):
    """One of torch's functions, which gets a row for each position."""
    return Step("drawn", lambda step, x: x + step.block(x.mean(0).T, None).T, block=Drawn(rng))


def draw(rng):
    if rng.random() < DRAWN_SHARE:
        return drawn(rng)
    if rng.random() < 0.4:
        name = rng.choice(list(PLAIN))
        return Step(name, PLAIN[name], rng.randint(2, 5))
    return rng.choice([convolution, convolution, transposed, pooling, normalisation, skip, positions])(rng)


def inputs(batch, length):
    generator = torch.Generator().manual_seed(100 * batch + length)
    return (torch.randn(batch, WIDTH, length, generator=generator, dtype=torch.float64),)


def build(seed):
    """A model, and a length at which it works."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    while True:
        layers = [nn.Conv1d(WIDTH, WIDTH, 1), *(draw(rng) for _ in range(rng.randint(1, 4)))]
        model = nn.Sequential(*layers).double().train(rng.random() < 0.7)
        for length in EXAMPLE_LENGTHS:
            if outcome(prepared(model, model.training), inputs(2, length)) is not None:
                return model, length


@dataclass
class Verdict:
    missed: list
    alarms: list
    report: fxguard.Report
    story: str

    @property
    def grade(self):
        """An inference may be wrong, since the report marks it as one. A run or a proof may not."""
        if any(point not in self.report.regions.inferred for point in (*self.missed, *self.alarms)):
            return "wrong"
        if self.missed or self.alarms:
            return "called safe by inference" if self.report.ok else "wrong at inferred points"
        return "undecided in part" if self.report.regions.undecided else "exact"

    def __str__(self):
        return f"{self.grade}: missed {self.missed[:4]}, alarms {self.alarms[:4]}\n{self.story}\n{self.report}"


def judge_grid(seed):
    """`transform`. A point that it calls repaired must work in the patched model."""
    model, usual = build(seed)
    options = {"batch": BATCHES, "axes": {"length": LENGTHS}, "mode": "train" if model.training else "eval"}
    with mock.patch.object(Engine, "policy", FRUGAL):
        patched, report = fxguard.transform(
            model, lambda size, length=usual: inputs(size, length), device="cpu", **options
        )
    original, patched = prepared(model, model.training), prepared(patched, model.training)
    by_intent = [finding.region for finding in report.findings if finding.code in ABOUT_INTENT - {"FXG304"}]
    missed, alarms = [], []
    for batch, length in itertools.product(BATCHES, LENGTHS):
        point = {"batch": batch, "length": length}
        said = report.verdict(**point)
        fails = outcome(patched if said == "repaired" else original, inputs(batch, length)) is None
        if fails and said in ("works", "repaired"):
            missed.append(point)
        elif not fails and said == "fails" and not any(point in region for region in by_intent):
            alarms.append(point)
    return Verdict(missed, alarms, report, f"seed {seed}: {model}")
