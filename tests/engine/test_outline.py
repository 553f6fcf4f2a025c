"""Parity in outline passes what full runs would, and nothing else."""

import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxguard
from fxguard.core.policy import Policy
from fxguard.engine.engine import Engine
from fxguard.passes.batch_norm.repairs import SafeBatchNorm
from fxguard.verify import outcome, parity
from support import EXAMPLE, Net, norm_net


@pytest.fixture(autouse=True)
def every_model_counts_as_large(monkeypatch):
    monkeypatch.setattr(Engine, "policy", Policy(outlined_bytes=0, spot_cost=0, largest_size_cost=0))


def transform(model, **options):
    return fxguard.transform(model, EXAMPLE, batch=9, device="cpu", **options)[1]


def outlined(report):
    return [(entry.size, entry.mode) for entry in report.parity if entry.note.endswith("in outline")]


def test_a_repaired_model_is_compared_without_a_full_run(monkeypatch):
    monkeypatch.setattr(outcome, "Watcher", None)  # which only a full run makes
    report = transform(norm_net())
    assert report.ok and outlined(report) == [(1, "train"), (1, "train"), (2, "train"), (4, "train"), (4, "eval")]
    assert report.parity[0].against == "fp64 formula" and 0 < report.parity[0].outputs.error < 1e-6
    assert "In 5 of them the calls were compared" in report.render("html")


def test_a_small_model_is_compared_in_full(monkeypatch):
    monkeypatch.setattr(Engine, "policy", Policy())
    assert not outlined(transform(norm_net()))


class Doubling(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


def with_backward_hook():
    model = Net(lambda m, x: m.fc(x))
    model.fc.register_full_backward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: Net(lambda m, x: m.fc(x) * (2 if x.sum() > 0 else 3)),
        lambda: Net(lambda m, x: Doubling.apply(m.fc(x))),
        lambda: Net(lambda m, x: m.fc(x) * (m.fc.weight.grad is None)),
        with_backward_hook,
    ],
    ids=["reads its data", "kernel", "reads a gradient", "backward hook"],
)
def test_what_an_outline_cannot_follow_is_run_in_full(build):
    report = transform(build(), mode="train")
    assert report.ok and report.parity and not outlined(report)


def usual(m, x):
    return F.dropout(m.fc(x).relu() - m.other(x).relu(), 0.5)


def without_gradient(m, x):
    with torch.no_grad():
        kept = m.fc(x).relu()
    return F.dropout(kept - m.other(x).relu(), 0.5)


def reseeded(m, x):
    torch.default_generator.manual_seed(0)
    return usual(m, x)


def swapped(m, x):
    first, second = m.fc(x).relu(), m.other(x).relu()
    return F.dropout(second - first, 0.5)


def returns_an_earlier_tensor(m, x):
    kept = m.fc(x).relu() - m.other(x).relu()
    F.dropout(kept, 0.5)
    return kept


@pytest.mark.parametrize(
    "changed",
    [
        lambda m, x: F.dropout(m.other(x).relu() - m.fc(x).relu(), 0.5),
        lambda m, x: F.dropout(m.fc(x).relu() - m.other(x).relu(), 0.25),
        lambda m, x: F.dropout(m.fc(x) - m.other(x).relu(), 0.5),
        lambda m, x: [usual(m, x)],
        lambda m, x: (setattr(m, "kept", m.spare), usual(m, x))[1],
        without_gradient,
        reseeded,
        swapped,
        returns_an_earlier_tensor,
    ],
    ids=["weights", "constant", "call left out", "container", "buffer", "no_grad", "seed", "operands", "output"],
)
def test_a_patched_model_that_differs_fails(changed, monkeypatch):
    def emitted(model, plan, graphs):
        model.body = lambda m, x: (torch.rand(3), changed(m, x))[1]
        return model

    model = Net(lambda m, x: (torch.rand(3), usual(m, x))[1], other=nn.Linear(4, 4))
    model.register_buffer("kept", torch.zeros(2))
    model.register_buffer("spare", torch.ones(2))
    assert outlined(transform(model, mode="train"))
    monkeypatch.setattr(outcome, "_emitted", emitted)
    assert not transform(model, mode="train").parity_holds


RIGHT = SafeBatchNorm.__call__


def other_value(self, module, call, x, *args):
    return RIGHT(self, module, call, x, *args) + 0.01


def other_gradient(self, module, call, x, *args):
    return RIGHT(self, module, call, 2 * x - x.detach(), *args)


def stray_gradient_let_through(self, module, call, x, *args):
    return RIGHT(SafeBatchNorm("pass", self.counts), module, call, x, *args)


def other_statistics(self, module, call, x, *args):
    result = RIGHT(self, module, call, x, *args)
    module.running_mean.add_(0.1)
    return result


@pytest.mark.parametrize("wrong", [other_value, other_gradient, stray_gradient_let_through, other_statistics])
def test_a_wrong_repair_is_withdrawn(wrong, monkeypatch):
    def call(self, module, callee, x, *args):
        return (wrong if len(x) == 1 else RIGHT)(self, module, callee, x, *args)

    def verify(*args, truly=parity.verify):
        with monkeypatch.context() as patch:
            patch.setattr(SafeBatchNorm, "__call__", call)
            return truly(*args)

    monkeypatch.setattr(parity, "verify", verify)
    assert "withdrawn" in transform(norm_net(), mode="train").findings[0].not_repaired


def test_another_repair_does_not_loosen_the_tolerance(monkeypatch):
    def call(self, module, callee, x, *args):
        result = RIGHT(self, module, callee, x, *args)
        return result + 0.01 * result.detach() if len(x) == 1 else result

    monkeypatch.setattr(SafeBatchNorm, "__call__", call)
    model = Net(lambda m, x: m.out(m.norm(m.fc(x))).squeeze(), norm=nn.BatchNorm1d(4), out=nn.Linear(4, 1))
    assert "withdrawn" in transform(model, mode="train").findings[0].not_repaired


def test_an_object_in_the_example_is_left_as_it_was():
    def body(m, x, cache):
        cache.calls += 1
        return m.inner(x)

    cache = types.SimpleNamespace(calls=0)
    report = fxguard.transform(Net(body, inner=norm_net()), (EXAMPLE, cache), batch=4, mode="train", device="cpu")[1]
    assert report.ok and len(outlined(report)) == 4 and cache.calls == 0


def test_code_that_fails_on_blank_weights_withdraws_no_repair():
    class Careful(nn.Sequential):
        def train(self, mode=True):
            self.table[self.mark - 7]
            return super().train(mode)

    model = Careful(*norm_net())
    model.register_buffer("mark", torch.tensor([7]))
    model.register_buffer("table", torch.ones(1))
    report = transform(model)
    assert report.ok and report.findings[0].fixed and (4, "eval") not in outlined(report)
