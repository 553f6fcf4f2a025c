"""Faults that only a DataParallel replica has. The oracle is torch's own DataParallel."""

import pytest
import torch
from torch import nn

import cpu_data_parallel
import fxguard
from support import Net, clean, codes

X = torch.randn(4, 4)


def on_replicas(model, *inputs):
    with cpu_data_parallel.imitated():
        return cpu_data_parallel.wrap(model, 2)(*inputs)


def test_a_forward_that_takes_its_first_parameter_raises_on_every_replica():
    model = Net(lambda m, x: m.fc(x.to(next(m.parameters()).device)))
    report = fxguard.check(model, X, batch=12, replicas=2, device="cpu")
    assert codes(report) == ["FXG310"] and report.failing == report.checked
    assert "next(m.parameters())" in report.findings[0].location.text()
    with pytest.raises(RuntimeError, match="StopIteration"):
        on_replicas(model, X)
    clean(model, X)


def test_a_penalty_over_the_parameters_is_silently_lost():
    model = Net(lambda m, x: m.fc(x) + sum(p.abs().sum() for p in m.parameters()))
    assert codes(fxguard.check(model, X, batch=12, replicas=2, device="cpu")) == ["FXG310"]
    assert not torch.allclose(on_replicas(model, X), model(X))


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x) + m.fc.weight.abs().sum(),
        lambda m, x: m.drop(m.fc(x)),
        lambda m, x: m.gru(x[:, None])[0],
        lambda m, x: m.scales[0] * m.normed(x),
    ],
)
def test_weights_that_are_named_are_there(body):
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    scales = nn.ParameterList([torch.ones(4)])
    clean(Net(body, drop=nn.Dropout(), gru=nn.GRU(4, 4, batch_first=True), normed=normed, scales=scales), X, replicas=2)


def test_outputs_that_are_padded_to_a_replicas_own_rows_cannot_be_joined():
    model = Net(lambda m, x, lengths: m.fc(x)[:, : lengths.max()])
    example = X, torch.tensor([2, 2, 3, 4])
    (finding,) = fxguard.check(model, example, batch=12, replicas=2, device="cpu").findings
    assert finding.code == "FXG306" and "depends on the data" in finding.message and "pad" in finding.suggestion
    with pytest.raises(RuntimeError):
        on_replicas(model, *example)


class OwnScatter(nn.DataParallel):
    def scatter(self, inputs, kwargs, device_ids):
        return super().scatter(inputs, kwargs, device_ids)


def test_a_wrapper_with_its_own_scatter_is_undecided():
    wrapper = cpu_data_parallel.wrap(Net(lambda m, x: m.fc(x)), 2)
    clean(wrapper, X)
    wrapper.__class__ = OwnScatter
    report = fxguard.check(wrapper, X, batch=12, device="cpu")
    assert report.undecided == report.checked and "cuts its inputs in its own way" in report.undecided.reason
    clean(wrapper, X, ignore=["FXG307"])


def test_inputs_of_irregular_shapes_are_undecided_on_replicas():
    def graphs(size):
        return torch.randn(size * (size + 1) // 2, 4)

    model = Net(lambda m, x: m.fc(x))
    clean(model, graphs)
    assert "irregular" in fxguard.check(model, graphs, batch=12, replicas=2, device="cpu").undecided.reason
