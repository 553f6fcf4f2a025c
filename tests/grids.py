"""What the tests of other axes share."""

import copy
import itertools

import torch

import fxguard
from fxguard.report import words
from support import fails

BATCHES, LENGTHS = range(1, 4), range(1, 25)
SIGNAL = "batch _ length"


def signal(batch, length=12):
    return torch.randn(batch, 4, length, generator=torch.Generator().manual_seed(length))


def image(batch, height=8, width=8):
    return torch.randn(batch, 4, height, width, generator=torch.Generator().manual_seed(height))


def options(model, **changes):
    usual = {"batch": BATCHES, "axes": {"length": LENGTHS}, "device": "cpu"}
    return {**usual, "mode": "train" if model.training else "eval", **changes}


def points(report):
    axes = report.regions.checked.grid.axes
    return [
        dict(zip((a.name for a in axes), sizes, strict=True)) for sizes in itertools.product(*(a.sizes for a in axes))
    ]


def agrees(report, model, make, patched=None, at=None):
    """Hold the verdict at every point against an eager run."""
    for point in at or points(report):
        inputs = make(**point)
        inputs = inputs if isinstance(inputs, tuple) else (inputs,)
        said = report.verdict(**point)
        wanted = ("fails", "repaired") if fails(model, inputs) else ("works",)
        assert said in wanted, f"{point}: {said}\n{report}"
        assert said != "repaired" or not fails(copy.deepcopy(patched), inputs), point


def checked(model, make=signal, dims=SIGNAL, **changes):
    """The report for a resized example, held against eager runs."""
    report = fxguard.check(model, make(2), dims=dims, **options(model, **changes))
    agrees(report, model, make)
    return report


def verdict_line(report):
    return words.verdict(report)
