"""A repair covers the whole grid, and parity is checked on both sides of each axis's boundaries."""

import copy

import pytest
import torch
from torch import nn

import fxguard
from grids import SIGNAL, agrees, options, signal, verdict_line
from stored_models import TidiedColumns, columns
from support import Net, codes, reloaded, same, step


def transformed(model, make=signal, dims=SIGNAL, **changes):
    patched, report = fxguard.transform(model, make(2), dims=dims, **options(model, **changes))
    agrees(report, model, make, patched)
    assert report.ok and all(finding.fixed for finding in report.findings), report
    return patched, report


@pytest.fixture(scope="module")
def pyramid():
    layers = [layer for _ in range(3) for layer in (nn.Conv1d(4, 4, 3, 2, 1), nn.BatchNorm1d(4))]
    return transformed(nn.Sequential(*layers))


@pytest.mark.slow
def test_every_layer_that_fails_anywhere_is_repaired(pyramid):
    _, report = pyramid
    assert {module for finding in report.findings for module in finding.modules} == {"1", "3", "5"}
    assert report.verdict(batch=1, length=1) == "repaired" and not report.failing and not report.remaining
    assert verdict_line(report).startswith("Repaired")


def test_parity_runs_on_both_sides_of_each_boundary(pyramid):
    compared = {(entry.size, dict(entry.lengths).get("length")): entry.against for entry in pyramid[1].parity}
    for last in (2, 4, 8):
        assert compared[1, last] == "fp64 formula" and (1, last + 1) in compared
    assert compared[1, 9] == compared[2, 1] == "the original"


def test_a_node_s_shape_is_in_terms_of_every_axis(pyramid):
    shapes = {node.name: node.meta["fxguard"].shape for node in pyramid[0].graph.nodes}
    rows, channels, length = shapes["_2"]
    assert (rows, channels) == ("batch", 4) and [eval(length, {"length": n}) for n in (4, 5, 12)] == [1, 2, 3]


def test_a_model_that_reads_its_data_has_no_fixed_number_for_a_length():
    model = nn.Sequential(Net(lambda net, x: x.repeat(1, 1, 2) * float(x.max() < 99)), nn.BatchNorm1d(4))
    patched, _ = fxguard.transform(model, signal(2), dims=SIGNAL, **options(model, axes={"length": [12, 13]}))
    assert [node.meta["fxguard"].shape for node in patched.graph.nodes][1] == ("batch", 4, "2*length")


def test_a_squeeze_keeps_every_axis_that_it_can_lose():
    model = Net(lambda net, x: x[:, :1].squeeze().cumsum(1)).eval()
    patched, report = transformed(model)
    assert {(f.axis, *f.sizes) for f in report.findings} == {("batch", 1), ("length", 1)}
    assert "squeeze() also drops the length axis when length is 1" in str(report)
    for shape in ((1, 1), (1, 5), (5, 1)):
        same(patched(signal(*shape)), signal(*shape)[:, 0].cumsum(1), exact=True)


def test_a_squeeze_that_only_changes_values_is_found_at_length_one():
    model = Net(lambda net, x: x[:, :1].squeeze().softmax(-1).reshape(len(x), -1)).eval()
    patched, report = fxguard.transform(model, signal(2), dims=SIGNAL, **options(model))
    assert report.verdict(batch=3, length=1) == "repaired"
    same(patched(signal(3, 1)), torch.ones(3, 1))


@pytest.fixture(scope="module")
def tidied():
    model = TidiedColumns().eval()
    return model, transformed(model, columns, ("batch length", "batch _"))[0]


@pytest.mark.many_cases
@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (1, 4), (3, 4)])
def test_one_squeeze_of_tensors_that_look_alike_tells_them_apart(tidied, shape):
    model, patched = tidied
    items, shop = columns(*shape)
    wanted = model.items(items).sum(1) + model.shops(shop[:, 0])
    for form in (patched, copy.deepcopy(patched), reloaded(patched), torch.compile(patched, backend="eager")):
        same(form(items, shop), wanted)


def test_such_a_repair_refuses_other_calls_than_it_has_seen(tidied):
    with pytest.raises(RuntimeError, match="squeezes other tensors"):
        tidied[1](*columns(3, 1), torch.ones(3, 1))


def test_cross_is_repaired_at_a_length_of_three():
    model = Net(lambda net, x: torch.cross(x[:, :3].mT, x[:, 1:].mT)).eval()
    patched, report = fxguard.transform(model, signal(2), dims=SIGNAL, **options(model))
    assert codes(report) == ["FXG204"] and [report.verdict(batch=2, length=n) for n in (3, 4)] == ["repaired", "works"]
    x = signal(2, 3)
    same(step(patched, (x,))[0], [torch.linalg.cross(x[:, :3].mT, x[:, 1:].mT)])


@pytest.mark.slow
def test_a_limit_of_cuda_is_on_the_product_of_the_axes():
    def windows(net, x):
        rows = x.mT.reshape(-1, 1, 2, 2)
        return torch.nn.functional.scaled_dot_product_attention(rows, rows, rows, dropout_p=0.1)

    wide = options(nn.Identity(), batch=64, axes={"length": 2048}, target="cuda")
    _, report = fxguard.transform(Net(windows), signal(2), dims=SIGNAL, **wide)
    assert (
        codes(report) == ["FXG401"]
        and report.ok
        and "when batch × length is at least 65,536" in " ".join(str(report).split())
    )
    assert [report.verdict(batch=32, length=n) for n in (2047, 2048)] == ["works", "repaired"]


def test_a_squeeze_still_drops_an_axis_that_is_one_in_the_example():
    model = Net(lambda net, x: net.fc(torch.nn.functional.avg_pool1d(x, 12).squeeze()).softmax(1)).eval()
    patched, _ = transformed(model, axes={"length": range(12, 24)})
    assert patched(signal(1, 20)).shape == (1, 4)
