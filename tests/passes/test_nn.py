"""`fxguard.nn`."""

import copy

import pytest
import torch
from torch import fx, nn

import fxguard
from support import reloaded, same, step

SHAPES = {"BatchNorm1d": (4,), "BatchNorm2d": (4, 1, 1), "BatchNorm3d": (4, 1, 1, 1)}


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}])
def test_real_batches_give_the_stock_layers_bits_and_state(name, options):
    stock, ours = getattr(nn, name)(4, **options), getattr(fxguard.nn, name)(4, **options)
    for training in (True, True, False):
        x = torch.randn(3, *SHAPES[name])
        same(ours.train(training)(x), stock.train(training)(x), exact=True)
        same(ours.state_dict(), stock.state_dict(), exact=True)
    ours.load_state_dict(stock.state_dict())
    assert isinstance(ours, type(stock)) and ours.train()(x[:1]).isfinite().all()


@pytest.mark.parametrize(("before", "gradient", "passes"), [(0, "auto", True), (1, "auto", False), (1, "pass", True)])
def test_one_value_gets_the_running_statistics_and_leaves_them(before, gradient, passes):
    layer, x = fxguard.nn.BatchNorm1d(4, gradient=gradient), torch.randn(1, 4, requires_grad=True)
    for _ in range(before):
        layer(torch.randn(5, 4))
    state = copy.deepcopy(layer.state_dict())
    result = layer(x)
    result.sum().backward()
    same(result, (x - state["running_mean"]) / (state["running_var"] + layer.eps).sqrt())
    same(layer.state_dict(), state, exact=True)
    assert bool(x.grad.any()) == passes


def exported(model):
    return torch.export.export(model, (torch.randn(3, 4),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)).module()


@pytest.mark.parametrize(
    "tool", [reloaded, fx.symbolic_trace, exported, lambda m: torch.compile(m, backend="eager", fullgraph=True)]
)
def test_tools_keep_the_repair(tool):
    model = nn.Sequential(nn.Linear(4, 4), fxguard.nn.BatchNorm1d(4))
    result, x = tool(copy.deepcopy(model)), torch.randn(1, 4)
    same(result(x), step(model, (x,))[0][0])


def test_a_check_finds_nothing_in_it():
    model = nn.Sequential(nn.Linear(4, 4), fxguard.nn.BatchNorm1d(4))
    report = fxguard.check(model, torch.randn(3, 4), device="cpu")
    assert report.ok and not report.findings and not report.inferred


def test_its_limits_on_cuda_are_still_found_and_repaired():
    model = nn.Sequential(fxguard.nn.BatchNorm1d(2)).half()
    options = {"batch": [2, 880_802], "target": "cuda", "device": "cpu", "mode": "train"}
    _, report = fxguard.transform(model, torch.randn(3, 2, 2).half(), **options)
    assert [(finding.code, finding.fixed) for finding in report.findings] == [("FXG403", True)]


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="expected 4D input"):
        fxguard.nn.BatchNorm2d(4)(torch.randn(2, 4))
    with pytest.raises(fxguard.UsageError, match="gradient must be"):
        fxguard.nn.BatchNorm2d(4, gradient="none")
