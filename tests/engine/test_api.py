import copy
import random

import numpy as np
import pytest
import torch
from torch import fx, nn
from torch.fx.passes.infra.pass_manager import PassManager

import fxguard
from support import Net, codes, norm_net, same

X = torch.randn(4, 4)


@pytest.mark.parametrize(
    ("model", "example", "options", "words"),
    [
        (len, X, {}, "must be a torch.nn.Module"),
        (nn.Linear(3, 3), X, {}, "rejects the example at its own batch size, 4"),
        (Net(lambda m, a, b: a + b), (X, X[:3]), {}, "no common batch axis"),
        (Net(lambda m, a, b: a), (X, X[:3]), {"batch_dim": 0}, "no common batch axis"),
        (norm_net(), torch.tensor(1.0), {}, "no input with a batch axis"),
        (norm_net(), X[:0], {}, "batch is empty"),
        (norm_net(), X, {"batch": range(5, 5)}, "is empty"),
        (norm_net(), X, {"batch": [0, 1]}, "must be positive"),
        (norm_net(), X, {"batch": -3}, "must be positive"),
        (norm_net(), X, {"batch": 2.5}, "batch must be"),
        (norm_net(), X, {"batch": 10**12}, "past the limit"),
        (norm_net(), X, {"batch_dim": 5}, "has shape"),
        (norm_net(), X, {"select": "FXG999"}, "unknown rule 'FXG999'.*FXG101"),
        (norm_net(), X, {"settings": {"batch-norm.gradient": "x"}}, "'auto', 'pass' or 'stop'"),
        (norm_net(), X, {"settings": {"batch-norm.colour": 1}}, "no setting"),
        (norm_net(), X, {"device": "cuda:99"}, 'no such CUDA GPU.*device="cpu"'),
        (norm_net(), X, {"mode": "training"}, "'both', 'train', 'eval'"),
        (norm_net(), X, {"replicas": 0}, "replicas must be positive"),
        (norm_net(), X, {"time_limit": -1}, "time_limit"),
        (norm_net(), X, {"memory": "12"}, "12GiB"),
        (norm_net(), X, {"memory": "1GiB", "optimizer": "lion"}, "unknown optimizer"),
        (norm_net(), X, {"batchsize": 4}, "unknown argument 'batchsize'"),
    ],
)
def test_bad_input_is_named(model, example, options, words):
    with pytest.raises(fxguard.UsageError, match=words):
        fxguard.check(model, example, **options)


class Meddler(nn.Module):
    """Changes all that it can reach, and raises `error` on a small batch."""

    def __init__(self, error):
        super().__init__()
        self.net, self.embed, self.calls, self.log, self.error = (
            norm_net(),
            nn.Embedding(3, 4, max_norm=0.1),
            0,
            [],
            error,
        )

    def forward(self, x):
        self.calls += 1
        self.log.append(1)
        self.net[0].weight.data.mul_(0.5)
        random.random(), np.random.rand(), torch.rand(1)
        torch.backends.cudnn.benchmark = True
        if self.error and len(x) == 1:
            raise self.error
        return self.net(x.add_(1) + self.embed(torch.tensor(1)))


@pytest.mark.parametrize("error", [None, KeyboardInterrupt])
def test_the_callers_world_is_untouched(error):
    model, x = Meddler(error), X.clone()
    model.net[0].weight.grad = torch.ones(6, 4)
    pointer = model.net[0].weight.data_ptr()

    def world():
        rng = (random.getstate(), np.random.get_state()[1:3][1], torch.get_rng_state().tolist())
        flags = (torch.backends.cudnn.benchmark, torch.is_grad_enabled(), [m.training for m in model.modules()])
        patches = ("forward" in vars(type(torch.autograd.Function)), "len" in globals(), sorted(vars(model.net[1])))
        return rng, flags, patches, model.calls, list(model.log), [p.grad is None for p in model.parameters()]

    before, state = world(), copy.deepcopy(model.state_dict())
    if error:
        with pytest.raises(error):
            fxguard.transform(model, x, batch=4)
    else:
        assert fxguard.transform(model, x, batch=4)[1].ok
    assert world() == before and model.net[0].weight.data_ptr() == pointer
    same((model.state_dict(), x, model.net[0].weight.grad), (state, X, torch.ones(6, 4)), exact=True)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_training_is_checked_whatever_the_grad_mode(context):
    model = norm_net()
    with context():
        patched, report = fxguard.transform(model, X, batch=3)
    assert report.ok and report.parity[0].gradients is not None
    patched(X[:1]).sum().backward()


def test_an_ignored_rule_leaves_its_failure_reported():
    for options in ({"ignore": "batch-norm"}, {"select": ["FXG201"]}):
        _, report = fxguard.transform(norm_net(), X, batch=3, **options)
        assert codes(report) == ["FXG001"] and list(report.remaining) == [1]


def test_a_rule_runs_alone_under_fxs_pass_manager():
    passes = PassManager([fxguard.as_pass("batch-norm", X, batch=4), fxguard.as_pass("cross", X, batch=4)], steps=2)
    result = passes(fx.symbolic_trace(norm_net()))
    assert result.modified and result.graph_module(X[:1]).isfinite().all()
    assert not passes(result.graph_module).modified


def test_assert_batch_safe_fails_with_the_report():
    assert fxguard.testing.assert_batch_safe(nn.Linear(4, 4), X, batch=4).ok
    with pytest.raises(AssertionError, match="FXG101 BatchNorm sees one value per channel at batch 1"):
        fxguard.testing.assert_batch_safe(norm_net(), X, batch=4)
