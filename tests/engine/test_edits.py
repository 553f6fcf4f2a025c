"""An edit to the patched model leaves the original as it was, and the other way round."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import fxguard
from support import Net, norm_net, same, step

X = torch.randn(4, 4)
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

EDITS = {
    "parametrized weight norm": lambda m: parametrizations.weight_norm(m.fc),
    "weight norm by hook": lambda m: nn.utils.weight_norm(m.fc),
    "weight norm on an RNN": lambda m: nn.utils.weight_norm(m.rnn, "weight_hh_l0"),
    "spectral norm": lambda m: nn.utils.spectral_norm(m.fc),
    "pruning": lambda m: prune.l1_unstructured(m.fc, "weight", 0.5),
    "a second parametrization": lambda m: parametrize.register_parametrization(m.tied, "bias", nn.Tanh()),
    "removing one": lambda m: parametrize.remove_parametrizations(m.tied, "weight", leave_parametrized=False),
    "a new weight": lambda m: setattr(m.fc, "weight", nn.Parameter(torch.zeros(4, 4))),
    "no bias": lambda m: setattr(m.fc, "bias", None),
    "a new buffer": lambda m: m.fc.register_buffer("extra", torch.ones(1)),
    "a new child": lambda m: m.net.append(nn.Tanh()),
    "a hook": lambda m: m.fc.register_forward_hook(lambda module, args, out: out * 2),
}


def build():
    tied = parametrize.register_parametrization(nn.Linear(4, 4), "weight", nn.Tanh())
    model = Net(lambda m, x: m.net(m.tied(m.rnn(m.fc(x)[None])[0][0])), net=norm_net(), rnn=nn.RNN(4, 4), tied=tied)
    model.fc.register_forward_hook(lambda module, args, out: out + 1)
    return model


@pytest.mark.many_cases
@pytest.mark.parametrize("edited", ["patched", "original"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_stays_with_its_model(name, edited):
    model = build().eval()
    patched, _ = fxguard.transform(model, X, batch=[1], mode="train", device="cpu")
    changed, other = (patched, model) if edited == "patched" else (model, patched)
    names, before = list(other.state_dict()), step(other, (X,))
    EDITS[name](changed)
    changed(X)
    assert list(other.state_dict()) == names
    same(step(other, (X,)), before, exact=True)


def fewer_channels(model):
    norm = model.net[1]
    norm.weight, norm.bias = (nn.Parameter(weight[:3].detach()) for weight in (norm.weight, norm.bias))
    norm.running_mean, norm.running_var = norm.running_mean[:3], norm.running_var[:3]


def scaled():
    model = Net(lambda m, x: m.net(x) * m.scale, net=norm_net())
    model.register_buffer("scale", torch.full((2,), 2.0))
    return model


@pytest.mark.parametrize(
    "edit",
    [
        fewer_channels,
        lambda m: prune.l1_unstructured(m.net[1], "weight", 0.5),
        lambda m: setattr(m, "scale", torch.ones(3)),
        lambda m: m.register_buffer("scale", torch.ones(2)),
        lambda m: m.register_buffer("extra", torch.ones(2)),
        lambda m: parametrize.register_parametrization(m, "scale", nn.Identity()),
        lambda m: m.to("meta"),
        lambda m: m.load_state_dict(scaled().double().state_dict(), assign=True),
    ],
)
def test_buffers_that_an_edit_replaces_stay_with_the_patched_model(edit):
    model = scaled()
    before = step(model, (X,))
    edit(fxguard.transform(model, X, batch=2, device="cpu")[0])
    same(step(model, (X,)), before, exact=True)


@pytest.mark.parametrize("moved", [0, 1])
def test_moving_either_model_moves_both(moved):
    model = norm_net()
    both = model, fxguard.transform(model, X, batch=2, device="cpu")[0]
    torch.func.functional_call(both[1].eval(), {k: v.clone() for k, v in model.state_dict().items()}, X)
    both[moved].double()
    both[1].train()
    both[1](X.double())
    assert [*map(id, both[0].buffers())] == [*map(id, both[1].buffers())] and model[1].num_batches_tracked == 1


def test_a_buffer_that_forward_replaces_is_shared_and_a_copy_has_its_own():
    def body(m, x):
        m.total = m.total + 1
        return m.net(x)

    model = Net(body, net=norm_net())
    model.register_buffer("total", torch.zeros(()))
    patched, _ = fxguard.transform(model, X, batch=2, device="cpu")
    twin = copy.deepcopy(patched)
    patched(X)
    assert [m.state_dict()["total"] for m in (model, patched, twin)] == [1, 1, 0]
