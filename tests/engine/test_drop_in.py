"""The patched model, at a size at which the original fails."""

import copy
import inspect
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

import fxguard
from fxguard import models_zoo
from support import Net, norm_net, reloaded, same, step

X = torch.randn(4, 4)
ONE = X[:1]


def patch(model, example=X, **options):
    patched, report = fxguard.transform(model, example, batch=4, device="cpu", **options)
    assert report.ok and list(report.failing) == [1], report
    return patched


class Traceable(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.unused, self.extra = norm_net(), nn.Linear(1, 1), None
        self.scale, self.config = 2.0, {"name": "a"}

    def forward(self, x: torch.Tensor, shift=0.0):
        y = F.dropout(self.net(x), 0.5, self.training) * self.scale + shift
        return y if self.extra is None else self.extra(y)


class Opaque(Traceable):
    def forward(self, x, shift=None, *, negate=False):
        y = super().forward(x, 0.0 if shift is None else shift)
        return -y if negate else y


@pytest.fixture(params=[Traceable, Opaque])
def model(request):
    return request.param()


def test_it_is_a_graph_module_with_the_same_parts(model):
    patched = patch(model)
    assert isinstance(patched, fx.GraphModule) and isinstance(patched, type(model))
    assert [*map(id, patched.state_dict(keep_vars=True).values())] == [
        *map(id, model.state_dict(keep_vars=True).values())
    ]
    assert inspect.signature(patched.forward) == inspect.signature(model.forward) and patched.config is model.config
    patched.load_state_dict(type(model)().state_dict())
    type(model)().load_state_dict(patched.state_dict())
    assert patched.net(ONE).shape == (1, 2) and len(patched.net[:2]) == 2 and isinstance(patched.net[1], nn.BatchNorm1d)
    with pytest.raises(ValueError, match="more than 1 value"):
        model(ONE)


class Pooled(nn.Module):
    def forward(self, x):
        rows, width = x.shape
        return x.view(rows, width, 1).squeeze().softmax(1)


def test_the_graph_shows_the_rewritten_node_and_is_what_runs():
    patched = patch(Pooled())
    (node,) = [n for n in patched.graph.nodes if getattr(n.target, "__name__", "") == "keep_axes"]
    assert "fxguard_keep_axes(" in patched.code and "fxguard_emit" not in patched.code
    same(fx.Interpreter(patched).run(ONE), ONE.softmax(1))
    next(iter(node.users)).target = "log_softmax"
    patched.recompile()
    for version in (patched, copy.deepcopy(patched), reloaded(patched)):
        same(version(ONE), ONE.log_softmax(1))


def test_an_earlier_optimizer_trains_it(model):
    optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.net[0].weight.clone()
    patch(model).net(ONE).sum().backward()
    optimizer.step()
    assert not torch.equal(model.net[0].weight, before)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("copier", [copy.deepcopy, reloaded])
def test_copies_are_repaired_and_independent(model, copier, inplace):
    patched = patch(model, inplace=inplace)
    clone = copier(patched)
    assert isinstance(clone, fx.GraphModule) != inplace and list(clone.state_dict()) == list(model.state_dict())
    same(step(clone, (ONE,)), step(patched, (ONE,)), exact=True)
    clone(X)
    assert (clone.net[1].num_batches_tracked, model.net[1].num_batches_tracked) == (1, 0)


@pytest.mark.slow
def test_it_loads_in_a_new_process(tmp_path):
    entry = models_zoo.load("pspnet")
    patched = patch(entry.model, entry.example)
    torch.save((patched, entry.example[:1], patched(entry.example[:1]).detach()), tmp_path / "model.pt")
    code = (
        "import torch; m, x, y = torch.load('model.pt', weights_only=False);"
        "assert torch.equal(m(x), y) and y.isfinite().all()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_to_and_autocast(model, dtype):
    patched = patch(model)
    with torch.autocast("cpu", torch.bfloat16):
        assert patched(ONE).dtype == torch.bfloat16
    assert patched.to(dtype)(ONE.to(dtype)).dtype == model(X.to(dtype)).dtype == dtype


def squeezed(x):
    return x[..., None].squeeze().softmax(1)


@pytest.mark.parametrize("reentrant", [False, True])
def test_repairs_inside_checkpoints(reentrant):
    def body(m, x):
        return checkpoint(squeezed, checkpoint(m.net, m.fc(x), use_reentrant=reentrant), use_reentrant=reentrant)

    model = Net(body, net=norm_net())
    plain = Net(lambda m, x: squeezed(m.net(m.fc(x))), net=norm_net())
    plain.load_state_dict(model.state_dict())
    same(step(patch(model), (ONE,)), step(patch(plain), (ONE,)))


def test_tied_weights_and_a_module_called_twice():
    norm = nn.BatchNorm1d(4)
    model = nn.Sequential(nn.Linear(4, 4), norm, nn.Linear(4, 4), norm)
    model[2].weight = model[0].weight
    patched = patch(model)
    assert patched[1] is patched[3] and patched[0].weight is patched[2].weight and patched(ONE).isfinite().all()


@pytest.mark.parametrize("inplace", [False, True])
def test_lazy_modules_stay_lazy(inplace):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    patched = patch(model, inplace=inplace)
    assert model[0].has_uninitialized_params()
    assert patched(ONE).shape == patched(ONE).shape == (1, 3) and model[0].weight.shape == (3, 4)


def test_hooks_added_before_and_after(model):
    calls = []
    early = [m.register_forward_hook(lambda *_, m=m: calls.append("early")) for m in (model, model.net, model.net[1])]
    patched = patch(model)
    for module in (patched, patched.net, patched.net[1], patched.net[0]):
        module.register_forward_hook(lambda *_: calls.append("late"))
    early[0].remove()
    calls.clear()
    patched(ONE)
    assert (calls.count("early"), calls.count("late")) == (2, 4)


def test_a_hook_that_writes_to_its_model_follows_the_copy():
    class Tapped(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = norm_net()
            self.net[1].register_forward_hook(lambda _, __, out: setattr(self, "tap", out))

        def forward(self, x):
            return self.net(x), self.tap

    assert patch(Tapped())(ONE)[1].shape == (1, 6)


def test_threads(model):
    patched = patch(model).net
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda i: patched(X[i % 4 :][:1]), range(64)))
    same(results, [patched(X[i % 4 :][:1]) for i in range(64)], exact=True)


def test_another_image_size():
    entry = models_zoo.load("pspnet")
    patched = patch(entry.model, entry.example)
    assert patched(torch.randn(1, 3, 30, 18)).shape == (1, 3, 15, 9) and all(
        b.isfinite().all() for b in patched.buffers()
    )


@pytest.mark.parametrize("inplace", [False, True])
def test_transforming_twice_changes_nothing_more(model, inplace):
    once = patch(model, inplace=inplace)
    twice, report = fxguard.transform(once, X, batch=4, inplace=inplace)
    assert report.ok and not report.findings and getattr(twice, "code", None) == getattr(once, "code", None)
    same(step(twice, (ONE,)), step(once, (ONE,)), exact=True)


def test_in_place_keeps_the_class_even_for_a_repair_in_the_root():
    entry = models_zoo.load("pooled_classifier")
    cls = type(entry.model)
    assert patch(entry.model, entry.example, inplace=True) is entry.model and type(entry.model) is cls
    assert entry.model(entry.example[:1]).shape == (1, 4)


def test_a_model_in_data_parallel():
    wrapped = nn.DataParallel(norm_net(), device_ids=[0] if torch.cuda.is_available() else None)
    patched = patch(wrapped)
    assert list(patched.state_dict()) == list(wrapped.state_dict()) and patched(ONE).shape == (1, 2)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_replica_uses_its_own_weights(inplace):
    norm = patch(norm_net(), inplace=inplace)[1]
    replica = norm._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(6), torch.full((6,), 7.0)
    same(replica(torch.randn(1, 6)), torch.full((1, 6), 7.0))


def test_a_model_that_fx_made():
    patched = patch(fx.symbolic_trace(nn.Sequential(norm_net(), Squeezer())))
    same(reloaded(patched)(ONE), copy.deepcopy(patched)(ONE), exact=True)


class Squeezer(nn.Module):
    def forward(self, x):
        return squeezed(x)


def test_a_model_with_no_source_and_awkward_names():
    scope = {"nn": nn}
    exec("class M(nn.Module):\n def forward(self, x): return self.graph(x)[..., None].squeeze().softmax(1)", scope)
    model = scope["M"]()
    model.graph = nn.Sequential()
    model.graph.add_module('a"); raise SystemExit("\n', norm_net())
    patched = patch(model)
    assert patched(ONE).shape == (1, 2) and isinstance(patched.graph, nn.Sequential)
