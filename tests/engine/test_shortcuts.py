"""A shortcut saves time and changes no report."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fxguard
from fxguard.core.policy import Policy
from fxguard.core.shortcuts import Shortcut
from fxguard.engine.engine import Engine
from fxguard.engine.loop import Loop
from support import Net

#: Tiny models take every shortcut under it, and few real runs are left to hide a wrong proof.
EAGER = Policy(
    skipped_backward_bytes=0, outlined_bytes=0, samples_before_blocks=8, spot_cost=0, largest_size_cost=0,
    every_size_cost=0,
)  # fmt: skip


def layer(body, **parts):
    return lambda: Net(body, **{name: make() for name, make in parts.items()})


#: Each takes and returns (batch, 4, 6). Some fail at a few sizes, and some only look as if they treat all rows alike.
LAYERS = [
    lambda: nn.Conv1d(4, 4, 3, padding=1),
    lambda: nn.Sequential(nn.MaxPool1d(2), nn.Upsample(scale_factor=2)),
    lambda: nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.BatchNorm1d(4), nn.ConvTranspose1d(4, 4, 6)),
    lambda: nn.Sequential(nn.Flatten(), nn.Linear(24, 24), nn.Unflatten(1, (4, 6))),
    lambda: nn.Sequential(nn.LayerNorm(6), nn.PReLU(4), nn.GroupNorm(2, 4)),
    layer(lambda self, x: F.linear(x, self.w, self.b), w=lambda: torch.randn(6, 6), b=lambda: torch.zeros(4, 1, 6)),
    layer(lambda self, x: x + self.rows, rows=lambda: nn.Parameter(torch.zeros(4, 1, 1))),
    layer(lambda self, x: torch.cat([x[..., :3], x.relu()[..., 3:]], 2) * x.relu()),
    layer(lambda self, x: sum(piece.sum(2, keepdim=True) for piece in x.split(2, 2)) + x),
    layer(lambda self, x: x[:30] + x),
]


def model_of(seed):
    torch.manual_seed(seed)
    layers = [LAYERS[seed % len(LAYERS)], *random.Random(seed).choices(LAYERS[:5], k=2)]
    return nn.Sequential(*(make() for make in layers))


def without(shortcut):
    return replace(EAGER, shortcuts=EAGER.shortcuts - {shortcut})


def verdicts(report):
    """All of a report but the rounding of its parity, and which runs it happened to need."""
    findings = [(f.code, f.modules, f.sizes, f.region, f.modes, f.fixed, f.error) for f in report.findings]
    parity = [(entry.size, entry.mode, entry.ok) for entry in report.parity]
    regions = report.regions and (report.regions.failing, report.regions.undecided)
    return report.failing, report.remaining, report.undecided, report.inferred, regions, findings, parity


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(len(LAYERS)))
def test_the_report_on_batch_sizes_is_the_same_with_each_shortcut_off(seed):
    loop, options = Loop(model_of(seed), torch.randn(4, 4, 6)), {"batch": 40, "mode": "train"}
    expected = verdicts(Engine(options, EAGER).transform(loop, inplace=False).report)
    for shortcut in set(Shortcut) - {Shortcut.SCREENED_SAMPLES}:
        report = Engine(options, without(shortcut)).transform(loop, inplace=False).report
        assert verdicts(report) == expected, shortcut


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("shortcut", [Shortcut.SHAPE_RULES, Shortcut.REUSED_RESULTS])
def test_the_report_on_a_grid_is_the_same_with_each_shortcut_off(shortcut, seed):
    draw = random.Random(seed).randint
    model = nn.Sequential(nn.Conv1d(2, 2, draw(1, 3), draw(1, 2)), nn.MaxPool1d(draw(1, 2)), nn.BatchNorm1d(2))
    loop = Loop(model, torch.randn(3, 2, 12))
    options = {"batch": 3, "axes": {"length": 12}, "dims": "batch _ length", "mode": "train"}
    reports = [Engine(options, policy).check(loop) for policy in (EAGER, without(shortcut))]
    assert verdicts(reports[0]) == verdicts(reports[1])


@pytest.mark.many_cases
@pytest.mark.parametrize("seed", range(3))
def test_the_report_on_a_table_is_the_same_if_each_row_is_measured(seed):
    features, labels = torch.randn(200, 4), torch.arange(200) % 3
    row, other = random.Random(seed).sample(range(200), 2)
    labels[row], features[other, 0] = 3 + seed, torch.nan
    loop = Loop(nn.Linear(4, 3), DataLoader(TensorDataset(features, labels), 8, shuffle=bool(seed)))
    options = {"loss": nn.CrossEntropyLoss(), "mode": "train"}
    reports = [Engine(options, policy).check(loop) for policy in (EAGER, without(Shortcut.SCREENED_SAMPLES))]
    assert str(reports[0]) == str(reports[1]) and {finding.sample for finding in reports[0].findings} == {row, other}


@pytest.mark.parametrize(
    ("rank", "bias"), [(2, ()), (2, (3,)), (2, (1, 3)), (2, (4, 3)), (2, (4, 1)), (3, (1, 3)), (3, (4, 5, 3))]
)
def test_a_linear_layer_gets_no_proof_that_its_bias_does_not_bear_out(use_policy, bias, rank):
    use_policy(spot_cost=0, largest_size_cost=0)
    model = Net(lambda self, x: F.linear(x, self.w, self.b), w=torch.randn(3, 2), b=torch.zeros(bias))

    def example(size):
        return torch.randn(size, 2) if rank == 2 else torch.randn(size, 5, 2)

    def works(size):
        try:
            return model(example(size)) is not None
        except RuntimeError:
            return False

    sizes = range(2, 14)
    failing = [size for size in sizes if not works(size)]
    assert list(fxguard.check(model, example(4), batch=sizes, mode="eval").failing) == failing
