"""The benchmark of architectures can tell a wrong report from a right one."""

import pytest
import torch
from torch import nn

from benchmarks.libraries import judge, oracle
from benchmarks.libraries.results import Outcome
from benchmarks.libraries.subject import Subject
from support import Net

BODIES = {
    "healthy": lambda net, x: net.fc(x),
    "raises at 3": lambda net, x: net.fc(x) if len(x) != 3 else x[9],
    "NaN at 1": lambda net, x: net.fc(x) / x.std(0),
    "loses an axis at 1": lambda net, x: net.fc(x).squeeze(),
    "mixes": lambda net, x: net.fc(x).softmax(0),
    "raises by chance": lambda net, x: net.fc(x) if torch.rand(()) > 0.2 else x[9],
    "is a little off": lambda net, x: net.fc(x) * 1.001,
}


def subject(model):
    return Subject("net", model, lambda batch, width: (torch.randn(batch, width),), 4, dims="batch _", largest_batch=4)


def net(name):
    torch.manual_seed(0)
    return Net(BODIES[name])


@pytest.mark.parametrize(
    ("reported", "real", "patched", "outcome"),
    [
        ("raises at 3", "raises at 3", "raises at 3", Outcome.EXACT),
        ("healthy", "raises at 3", "raises at 3", Outcome.MISS),
        ("healthy", "NaN at 1", "NaN at 1", Outcome.MISS),
        ("healthy", "loses an axis at 1", "loses an axis at 1", Outcome.MISS),
        ("raises at 3", "healthy", "healthy", Outcome.FALSE_ALARM),
        ("raises by chance", "raises by chance", "raises by chance", Outcome.UNDECIDED),
        ("healthy", "healthy", "is a little off", Outcome.WRONG_REPAIR),
        ("healthy", "mixes", "mixes", Outcome.SILENT),
    ],
)
def test_a_report_on_another_model_is_judged_wrong(reported, real, patched, outcome):
    _, report = judge.transform(subject(net(reported)), time_limit=60)
    assert judge.hold("net", subject(net(real)), net(patched), report).outcome is outcome


def test_a_repair_counts_only_if_the_patched_model_works():
    norm = subject(nn.Sequential(nn.BatchNorm1d(4)))
    patched, report = judge.transform(norm, time_limit=60)
    assert judge.hold("norm", norm, patched, report).outcome is Outcome.EXACT
    assert judge.hold("norm", norm, norm.model, report).outcome is Outcome.WRONG_REPAIR


def test_a_step_of_the_oracle_leaves_no_hook_behind():
    def doubles_by_a_hook(net, x):
        net.fc.register_forward_hook(lambda layer, inputs, output: 2 * output)
        return net.fc(x)

    model, inputs = Net(doubles_by_a_hook), (torch.randn(2, 4),)
    assert oracle.step(model, inputs, training=True).equals(oracle.step(model, inputs, training=True))
