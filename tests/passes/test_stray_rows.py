"""A run that is resumed, or that saves memory, treats a stray row as the plain and unbroken run does."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxguard
from support import Net, reloaded, same

X = torch.randn(4, 4)


class HandWritten(nn.Module):
    """It has no `num_batches_tracked`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(4))
        self.register_buffer("running_var", torch.ones(4))

    def forward(self, x):
        mean, var = self.running_mean, self.running_var
        if self.training:
            mean, var = x.mean(0), x.var(0, correction=0)
            self.running_mean.lerp_(mean.detach(), 0.1)
            self.running_var.lerp_(x.detach().var(0), 0.1)
        return (x - mean) / (var + 1e-5).sqrt()


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, mean, var):
        ctx.save_for_backward(x)
        return F.batch_norm(x, mean, var, training=True)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            return *torch.autograd.grad(F.batch_norm(x, None, None, training=True), x, grad), None, None


class Fused(nn.BatchNorm1d):
    def forward(self, x):
        self.num_batches_tracked += 1
        return Kernel.apply(x, self.running_mean, self.running_var)


LAYERS = {
    "stock": lambda: nn.BatchNorm1d(4),
    "hand-written": HandWritten,
    "fused": lambda: Fused(4, affine=False),
    "ours": lambda: fxguard.nn.BatchNorm1d(4),
}


def build(kind="stock"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), LAYERS[kind]())


def repaired(model, batch=2, **options):
    patched, report = fxguard.transform(model, X, batch=batch, mode="train", device="cpu", **options)
    assert report.ok, report
    return patched


def passes(model, sizes):
    """For each single row among these batches, whether its gradient reaches the first layer."""
    seen = []
    for size in sizes:
        model.zero_grad()
        model(X[:size].clone().requires_grad_()).pow(3).sum().backward()
        seen += [bool(next(model.parameters()).grad.any())] if size == 1 else []
    return seen


@pytest.fixture(scope="module", params=LAYERS)
def fresh(request):
    return repaired(build(request.param))


@pytest.mark.parametrize(
    ("before", "saved"),
    [([4], dict), ([1, 1], dict), ([4, 1, 1, 1], reloaded), ([4, *[1] * 9], reloaded)],
    ids=["stray, a plain dict", "batch 1, a plain dict", "partway", "batch 1 after real batches"],
)
def test_a_resumed_run_goes_on_as_the_unbroken_one(fresh, before, saved):
    running, resumed = copy.deepcopy(fresh), copy.deepcopy(fresh)
    passes(running, before)
    passes(resumed, [4, 1])  # what it did before the load no longer counts
    resumed.load_state_dict(saved(running.state_dict()))
    assert passes(resumed, [1] * 9) == passes(running, [1] * 9)


@pytest.mark.parametrize(("kind", "inplace"), [("stock", False), ("stock", True), ("fused", True)])
def test_a_model_that_is_repaired_after_its_checkpoint_is_loaded_stops_the_stray_row(kind, inplace):
    model = build(kind)
    model(X)
    assert passes(repaired(model, inplace=inplace), [1] * 9) == [False] * 8 + [True]


def test_no_row_is_stray_in_a_run_that_has_only_batch_one():
    model = build()
    model(X)
    patched = repaired(model, batch=[1])
    patched.load_state_dict(dict(patched.state_dict()))
    assert passes(patched, [1]) == [True]


def test_the_state_dict_is_the_originals_and_holds_nothing_of_fxguard(tmp_path):
    patched, model = repaired(build()), build()
    passes(patched, [4, 1])
    torch.save(patched.state_dict(), tmp_path / "state.pt")
    model.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    same(model.state_dict(), patched.state_dict(), exact=True)


def test_an_export_for_training_says_that_it_cannot_tell_a_stray_row():
    with pytest.warns(RuntimeWarning, match="passes a stray row's gradient"):
        torch.export.export(build("ours"), (X,), strict=False)


def compiled(model, backend="aot_eager"):
    torch.compiler.reset()
    return torch.compile(model, backend="fxguard", options={"backend": backend})


@pytest.mark.parametrize(("before", "expected"), [([4], False), ([], True)])
def test_the_backend_resumes_too(before, expected):
    model = build()
    passes(model, before)
    assert passes(compiled(model), [1]) == [expected]


def saving(function, x, reentrant=False):
    return checkpoint(function, x, use_reentrant=reentrant)


SIZES, STOPPED_FOR_EIGHT = [1, 4, *[1] * 9], [True, *[False] * 8, True]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("body", "backend"),
    [
        (lambda m, x: saving(m.norm, m.fc(x)), "inductor"),
        (lambda m, x: saving(m.norm, m.fc(x), reentrant=True), "aot_eager"),
        (lambda m, x: saving(lambda y: saving(m.norm, m.fc(y)).tanh(), x), "aot_eager"),
    ],
    ids=["inductor", "reentrant", "nested"],
)
def test_a_checkpoint_in_a_compiled_graph_changes_nothing(body, backend):
    assert passes(compiled(Net(body, norm=nn.BatchNorm1d(4)), backend), SIZES) == STOPPED_FOR_EIGHT


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_graph_changes_nothing(reentrant):
    model = Net(lambda m, x: saving(m.norm, m.fc(x), reentrant), norm=compiled(nn.Sequential(nn.BatchNorm1d(4))))
    assert passes(model, SIZES) == STOPPED_FOR_EIGHT
