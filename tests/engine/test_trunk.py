"""A large model's later runs leave out the backward of its first layers, and still find each fault in backward."""

import math

import pytest
import torch
from torch import nn

import fxguard
from fxguard.core.policy import Policy
from fxguard.diagnose import job
from support import EXAMPLE, Net


@pytest.fixture(autouse=True)
def every_model_counts_as_large(monkeypatch):
    monkeypatch.setattr(job, "POLICY", Policy(skipped_backward_bytes=0))


def check(head, trunk=lambda m, x: m.fc(x).tanh()):
    def body(m, x):
        features = trunk(m, x)
        features.sum().item()  # it reads its data, so every size is run
        return head(m, features)

    return fxguard.check(Net(body, head=nn.Linear(4, 4)), EXAMPLE, batch=7, mode="train", device="cpu")


def test_the_trunks_backward_runs_for_the_example_and_one_row(capsys):
    def trunk(m, x):
        features = m.fc(x)
        features.grad_fn.register_prehook(lambda gradients: print(len(gradients[0])))
        return features.tanh()

    assert check(lambda m, y: m.head(y.exp()), trunk).ok
    assert capsys.readouterr().out.split() == ["4", "1"]


def zero_at_six(y):
    return float(len(y) != 6)


@pytest.mark.parametrize(
    "head",
    [
        lambda m, y: (y.exp() * zero_at_six(y)).sqrt(),
        lambda m, y: y + (m.head.bias.exp() * zero_at_six(y)).sqrt(),
        lambda m, y: m.head(y.exp() / zero_at_six(y)).nan_to_num(0, 0, 0),
        lambda m, y: y.div_(2) if len(y) == 6 else y / 2,
        lambda m, y: y.exp().div_(2) if len(y) == 6 else y.exp(),
    ],
    ids=["NaN into the trunk", "NaN into a weight", "a masked NaN", "writes to the trunk", "raises in the head"],
)
def test_a_fault_in_backward_at_one_size_is_found(head):
    assert list(check(head).failing) == [6]


def test_so_is_one_from_a_nan_that_enters_the_trunk():
    report = check(lambda m, y: y.nan_to_num(0, 0, 0), lambda m, x: m.fc(x / zero_at_six(x)))
    assert list(report.failing) == [6]


def test_so_is_one_from_a_nan_that_the_trunk_makes():
    report = check(lambda m, y: y.nan_to_num(0), lambda m, x: (m.fc(x) + (-math.inf if len(x) == 6 else 0)).softmax(1))
    assert list(report.failing) == [6]


def test_so_is_a_write_within_the_trunk_to_what_is_a_copy_at_other_sizes():
    def trunk(m, x):
        rows = x[:1] if len(x) == 6 else x[:1].repeat(2, 1)
        return m.fc(rows).tanh().transpose(0, 1).contiguous().add_(1)

    assert list(check(lambda m, y: y.exp().sum(), trunk).failing) == [6]


def test_a_model_that_takes_a_list_is_decided_however_large_its_samples(monkeypatch):
    monkeypatch.setattr(job, "POLICY", Policy(probe_limits=((0, 257),)))
    model = Net(lambda m, images: [m.fc(image) for image in images])
    report = fxguard.check(model, ([torch.randn(3, 4), torch.randn(5, 4)],), mode="train", device="cpu")
    assert report.ok and report.inferred.first == 4
