"""The rules that report a fault and leave the repair to its author."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from support import Net, clean, hold

X = torch.randn(4, 4)
NOT_FOUR, ODD, ABOVE_ONE = [n for n in range(1, 13) if n != 4], range(1, 13, 2), range(2, 13)


def net(body):
    model = Net(body, gru=nn.GRU(4, 4, batch_first=True))
    model.register_buffer("mask", torch.ones(4, 4))
    return model


def halves(m, x):
    a, b = m.fc(x).chunk(2)
    return (a * b).sum()


def attention(m, x, heads):
    tokens = m.fc(x)[:, None, :, None].expand(-1, heads, -1, 2)
    return (tokens @ tokens.mT).masked_fill(x[:, :, None] > x[:, None], -9.0)


FAULTS = {
    "view": ("FXG301", NOT_FOUR, lambda m, x: m.fc(x.view(4, -1))),
    "silent view": ("FXG301", NOT_FOUR, lambda m, x: m.fc(x).reshape(4, -1).mean(1)),
    "state": ("FXG301", NOT_FOUR, lambda m, x: m.gru(x[:, None], torch.zeros(1, 4, 4))[0]),
    "buffer": ("FXG301", NOT_FOUR, lambda m, x: m.fc(x) * m.mask),
    "std": ("FXG302", [1], lambda m, x: m.fc(x) / m.fc(x).std(0)),
    "biased std": ("FXG302", [1], lambda m, x: (m.fc(x) - m.fc(x).mean(0)) / m.fc(x).std(0, correction=0)),
    "groups": ("FXG303", ODD, lambda m, x: m.fc(x).view(-1, 2, 4).mean(1)),
    "halves": ("FXG303", ODD, halves),
    "lost rows": ("FXG303", ODD, lambda m, x: m.fc(x)[: len(x) // 2 * 2].sum()),
    "topk": ("FXG304", [1, 2], lambda m, x: m.fc(x).topk(3, dim=0).values),
    "outer": ("FXG305", ABOVE_ONE, lambda m, x: (m.fc(x)[:, :1] - x[:, 0]).mean()),
    "loss": ("FXG305", ABOVE_ONE, lambda m, x: F.mse_loss(m.fc(x)[:, 0], x[:, 0].unsqueeze(1))),
    "heads": ("FXG305", ABOVE_ONE, lambda m, x: attention(m, x, 4)),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_reported_with_its_cause(name):
    code, failing, body = FAULTS[name]
    _, report = hold(net(body), X, code, failing, repaired=False)
    assert {finding.location.file for finding in report.findings} == {__file__}


def test_the_line_of_the_cause_and_the_line_where_it_surfaces():
    _, report = hold(net(halves), X, "FXG303", ODD, repaired=False)
    (finding,) = report.findings
    assert "chunk(2)" in finding.location.text() and "a * b" in finding.surfaces.text()


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x.view(x.size(0), -1)).view(-1, 4),
        lambda m, x: m.fc(x).view(-1, 2, 2).permute(1, 0, 2).reshape(2, -1),
        lambda m, x: m.gru(x[:, None], x.new_zeros(1, len(x), 4))[0],
        lambda m, x: m.fc(x) @ m.mask,
        lambda m, x: m.fc(x).std(1),
        lambda m, x: m.fc(x).std(0) if len(x) > 1 else x[0],
        lambda m, x: torch.cat([m.fc(part) for part in x.chunk(2)]),
        lambda m, x: m.fc(torch.cat([x, -x])).chunk(2)[1],
        lambda m, x: (m.fc(x)[1:] - x[:-1]).sum(),
        lambda m, x: m.fc(x).flatten().sort().values[:9].sum(),
        lambda m, x: m.fc(x).topk(min(3, len(x)), dim=0).values,
        lambda m, x: m.fc(x)[:, 0, None] - m.fc(x)[:, 0],
        lambda m, x: m.fc(x)[:, 0, None] * x[:, 0],
        lambda m, x: m.fc(x).unsqueeze(1).abs() - x,
        lambda m, x: x.norm(dim=1, keepdim=True) * m.fc(x).norm(dim=1) - torch.cdist(x, m.fc(x)),
    ],
)
def test_a_near_miss_gets_no_finding(body):
    clean(net(body), X)


def test_a_prediction_against_every_target_is_a_warning_where_the_new_axis_is_written_out():
    report = fxguard.check(net(lambda m, x: (m.fc(x)[:, 0, None] - x[:, 0]).square().mean()), X, batch=12)
    assert report.ok and [(f.code, f.severity) for f in report.findings] == [("FXG305", "warning")]
