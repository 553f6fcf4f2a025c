"""Wrong rewrites are injected, and parity must catch and withdraw each."""

import pytest
import torch

import fxguard
from fxguard import models_zoo
from fxguard.passes.batch_norm.repairs import SafeBatchNorm
from fxguard.passes.tail_split.rule import TailSplit
from support import Net, norm_net

X = torch.randn(4, 4)
RIGHT = SafeBatchNorm.__call__


def wrong_output(self, module, call, x, *args):
    return RIGHT(self, module, call, x, *args) * (1.01 if len(x) == 1 else 1)


def wrong_gradient(self, module, call, x, *args):
    return RIGHT(self, module, call, x.detach() + (x - x.detach()) * (0.5 if len(x) == 1 else 1), *args)


def wrong_buffer(self, module, call, x, mean, *args):
    y = RIGHT(self, module, call, x, mean, *args)
    if len(x) == 1:
        mean.add_(0.01)
    return y


def wrong_where_it_worked(self, module, call, x, *args):
    return RIGHT(self, module, call, x, *args) * (1 if len(x) == 1 else 1 + 2e-7)


def raises(self, module, call, x, *args):
    raise RuntimeError("broken repair")


@pytest.mark.many_cases
@pytest.mark.parametrize("wrong", [wrong_output, wrong_gradient, wrong_buffer, wrong_where_it_worked, raises])
def test_a_wrong_rewrite_is_withdrawn(monkeypatch, wrong):
    monkeypatch.setattr(SafeBatchNorm, "__call__", wrong)
    patched, report = fxguard.transform(norm_net(), X, batch=4, device="cpu")
    (finding,) = report.findings
    assert not finding.fixed and "withdrawn" in finding.not_repaired and list(report.remaining) == [1] and not report.ok
    with pytest.raises(ValueError, match="more than 1 value"):
        patched(X[:1])


def test_only_the_wrong_one_of_two_repairs_is_withdrawn(monkeypatch):
    monkeypatch.setattr(SafeBatchNorm, "__call__", wrong_output)
    model = Net(lambda m, x: m.net(x) + torch.cross(x[:, :3], m.fc(x)[:, :3])[:, :2], net=norm_net())
    _, report = fxguard.transform(model, X, batch=5, device="cpu")
    assert {f.code: f.fixed for f in report.findings} == {"FXG101": False, "FXG204": True}


def test_a_split_that_misplaces_its_tail_is_withdrawn(monkeypatch):
    right = TailSplit.__call__
    monkeypatch.setattr(
        TailSplit, "__call__", lambda self, m, c, x, *a: right(self, m, c, x, *a).roll(len(x) % 64 * (len(x) > 64), 0)
    )
    entry = models_zoo.load("dcn")
    _, report = fxguard.transform(entry.model, entry.example, batch=[64, 65], mode="eval", device="cpu")
    assert list(report.remaining) == [65]


def test_both_sides_of_each_boundary_are_compared():
    entry = models_zoo.load("dcn")
    _, report = fxguard.transform(entry.model, entry.example, batch=130, mode="train", device="cpu")
    against = {entry.size: entry.against for entry in report.parity}
    assert [against[n] for n in (64, 65, 127, 128, 129)] == [
        "the original",
        "row by row",
        "row by row",
        "the original",
        "row by row",
    ]
    assert {entry.device for entry in report.parity} == {"cpu"}


def test_running_out_of_memory_skips_that_size(monkeypatch):
    def scarce(self, module, call, x, *args):
        if len(x) == 2:
            raise torch.OutOfMemoryError
        return RIGHT(self, module, call, x, *args)

    monkeypatch.setattr(SafeBatchNorm, "__call__", scarce)
    _, report = fxguard.transform(norm_net(), X, batch=4, mode="train", device="cpu")
    assert report.ok and [entry.note for entry in report.parity if entry.skipped] == ["skipped: out of memory"]
