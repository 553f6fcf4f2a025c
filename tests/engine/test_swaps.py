"""A repair outlasts a swap of its layer, or its loss is announced."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

import fxguard
from stored_models import SpeltOutNorm
from support import norm_net, reloaded, same
from tool_models import Squeezing, X, patch

ONE = X[:1]
convert = nn.SyncBatchNorm.convert_sync_batchnorm
pytestmark = pytest.mark.filterwarnings("error:fxguard")


class StaysPython(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({"blocks": nn.ModuleList([norm_net()])})
        self.norm = nn.BatchNorm1d(2)

    def features(self, x):
        return self.parts["blocks"][0](x)

    def forward(self, x):
        y = self.norm(self.features(x))
        return y if self.training else -y


@pytest.fixture(scope="module", params=[False, True], ids=["copy", "in place"])
def template(request):
    return patch(StaysPython(), X, inplace=request.param)


@pytest.fixture
def patched(template):
    return copy.deepcopy(template)


@pytest.mark.parametrize("then", [lambda model: model, copy.deepcopy, reloaded], ids=["as is", "copied", "saved"])
def test_a_converted_model_is_repaired_in_every_part(template, then):
    want = copy.deepcopy(template)
    model = then(convert(then(copy.deepcopy(template))))
    assert type(model.norm) is nn.SyncBatchNorm and list(model.state_dict()) == list(want.state_dict())
    same(model(ONE), want(ONE), exact=True)
    same(model.features(ONE), model.parts["blocks"][0][:](ONE), exact=True)
    same(model(X), want(X), exact=True)


@pytest.mark.parametrize(
    "build",
    [
        lambda: patch(nn.BatchNorm1d(4), X),
        lambda: patch(nn.BatchNorm1d(4), X, inplace=True),
        lambda: patch(norm_net(), X)[:2],
        lambda: patch(nn.Sequential(SpeltOutNorm(4)), X),
        lambda: reloaded(nn.Sequential(fxguard.nn.BatchNorm1d(4))),
    ],
    ids=["root", "root in place", "slice", "hand-written", "ours"],
)
def test_a_converted_layer_goes_on_counting_with_no_parent_of_ours(build):
    model, x = build(), ONE.clone().requires_grad_()
    for rows in (X, *[ONE] * 7):
        model(rows)
    model = convert(model)
    assert any(type(module) is nn.SyncBatchNorm for module in model.modules())
    assert [bool(torch.autograd.grad(model(x).sum(), x)[0].any()) for _ in range(2)] == [False, True]


class WithActivation(nn.BatchNorm1d):
    def forward(self, x):
        return F.relu(super().forward(x))


def assign(model):
    model.norm = nn.BatchNorm1d(2)


def delete_first(model):
    del model.norm
    model.add_module("norm", WithActivation(2))


def by_way_of_identity(model):
    model.norm = nn.Identity()
    assert "forward" not in vars(model.norm)
    model.norm = nn.Sequential(nn.Tanh(), nn.BatchNorm1d(2))


def a_container_and_then_its_layer(model):
    model.parts["blocks"] = nn.ModuleList([norm_net()])
    model.parts["blocks"][0][1] = nn.BatchNorm1d(6)


@pytest.mark.parametrize("swap", [assign, delete_first, by_way_of_identity, a_container_and_then_its_layer])
def test_a_layer_that_is_assigned_gets_the_repair(patched, swap):
    swap(patched)
    assert patched(ONE).isfinite().all() and reloaded(patched)(ONE).isfinite().all()


def test_a_swapped_model_compiles_whole_and_checks_clean(patched):
    torch.compiler.reset()
    same(torch.compile(convert(patched), backend="eager", fullgraph=True)(ONE), patched(ONE))
    assert fxguard.check(patched, X, batch=4, device="cpu").ok


def test_a_layer_that_is_wrapped_or_moved_is_no_loss(patched):
    patched.norm = nn.Sequential(patched.norm)
    patched.parts["blocks"][0].insert(0, nn.Tanh())
    assert patched(ONE).isfinite().all()


def test_a_repair_that_cannot_go_on_is_announced(patched):
    with pytest.warns(RuntimeWarning, match="SpeltOutNorm that is now 'norm' lacks .*safe_batch_norm"):
        patched.norm = SpeltOutNorm(2)
    with pytest.warns(RuntimeWarning, match="deleted BatchNorm1d"):
        del patched.parts["blocks"][0][1]
    model = patch(nn.Sequential(Squeezing()), X)
    with pytest.warns(RuntimeWarning, match="keep_axes"):
        model[0] = Squeezing()


def test_a_trace_that_leaves_out_the_roots_repair_is_announced():
    model = patch(Squeezing(), X, inplace=True)
    assert fx.symbolic_trace(nn.Sequential(model))(ONE).shape == (1, 3)
    with pytest.warns(RuntimeWarning, match="its graph lacks the repair keep_axes"):
        fx.symbolic_trace(model)


def test_quantization_aware_training_announces_its_new_layers():
    quantization = pytest.importorskip("torch.ao.quantization")
    quantize_fx = pytest.importorskip("torch.ao.quantization.quantize_fx")
    with pytest.warns(RuntimeWarning, match="prepare_qat_fx"):
        quantize_fx.prepare_qat_fx(patch(norm_net(), X), quantization.get_default_qat_qconfig_mapping(), (X,))


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.chain, self.blocks = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh()), nn.ModuleList([nn.BatchNorm1d(4)])
        self.heads = nn.ModuleDict({"main": nn.BatchNorm1d(4)})

    def forward(self, x):
        x = self.chain[0](self.chain(x)) + self.blocks[-1](x) * len(self.blocks)
        for layer in (*self.blocks, *self.heads.values(), *self.chain.children()):
            x = layer(x)
        for name in self.heads:
            x = self.heads[name](x)
        return x if self.training and "main" in self.heads else -x


@pytest.mark.parametrize("inplace", [False, True])
def test_dynamo_reads_every_kind_of_container_and_notices_a_swap(inplace):
    patched = patch(Containers(), X, inplace=inplace)
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    same(compiled(X), patched(X))
    patched.chain[1] = nn.Sigmoid()
    same(compiled(X), patched(X))
