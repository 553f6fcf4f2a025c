"""A call past a limit is cut into pieces that are under it, or is reported without a repair."""

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import fxguard
from fxguard.passes.cuda_limit import demands
from limit_support import CUDA, X, attention, compile_for_cuda, spread
from support import Net, codes, rows, same, step


class Kernel(TorchFunctionMode):
    """Notes how much of a quantity each call of an op has, by `count(first argument, result)`."""

    def __init__(self, name, count):
        super().__init__()
        self.name, self.count, self.amounts = name, count, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") == self.name:
            self.amounts.append(self.count((*args, *(kwargs or {}).values())[0], result))
        return result


def varied(m, x, *shape):
    weights = torch.arange(1, torch.Size(shape).numel() + 1, device=x.device).view(shape).cos()
    return (spread(m, x, *shape) + weights).sin()


def grouped(m, x):
    keys = varied(m, x, 3, 4)[None]
    query = varied(m, x, 3, 3, 4).flatten(0, 1)[None]
    return attention(query, keys, keys, attn_mask=query[0, :, :, :3], enable_gqa=True)


def eigenvectors(m, x):
    matrices = varied(m, x, 2, 2, 2) + torch.diag(torch.tensor([0.0, 5.0]))
    values, vectors = torch.linalg.eigh(matrices, "U")
    return values, vectors.square()


DISTANCES = "cdist", lambda x, y: y.numel()
HEADS = "scaled_dot_product_attention", lambda x, y: y.shape[-3]
# The lowered limits, the first size past them, the op and its quantity, and the model.
SPLITS = {
    "all pairs": ({"cdist-distances": 50}, 8, DISTANCES, lambda m, x: torch.cdist(m.fc(x), x, p=3)),
    "one long row": ({"cdist-distances": 7}, 8, DISTANCES, lambda m, x: torch.cdist(m.fc.bias[None], x, p=1)),
    "matrices": ({"cdist-distances": 60}, 6, DISTANCES, lambda m, x: torch.cdist(varied(m, x, 3, 4), m.fc.weight)),
    "large matrices": (
        {"cdist-distances": 60},
        4,
        DISTANCES,
        lambda m, x: torch.cdist(m.fc(x).expand(2, 1, -1, 4), torch.stack([x, x + 1]), p=1),
    ),
    "differences": (
        {"cdist-backward-batched": 9 * 48},
        6,
        ("cdist", lambda x, y: (y.shape[:-2].numel() - 1) * 48),
        lambda m, x: torch.cdist(varied(m, x, 2, 3, 4), m.fc.weight, p=1),
    ),
    "heads": ({"attention-heads": 5}, 6, HEADS, lambda m, x: attention(*[varied(m, x, 3, 4).expand(2, -1, 3, 4)] * 3)),
    "grouped heads": ({"attention-heads": 16}, 6, HEADS, grouped),
    "rows and heads": (
        {"attention-heads": 5, "attention-dropout": 5},
        6,
        ("scaled_dot_product_attention", lambda x, y: max(y.shape[:2])),
        lambda m, x: attention(*[varied(m, x, 3, 4) * x[:, 0].view(-1, 1, 1, 1)] * 3, dropout_p=1e-9),
    ),
    "eigh": ({"eigvalsh": 10}, 6, ("linalg_eigh", lambda x, y: x.shape[:-2].numel()), eigenvectors),
    "large grid": (
        {"grid-sample-large": 5},
        6,
        ("grid_sample", lambda x, y: len(y)),
        lambda m, x: F.grid_sample(varied(m, x, 1, 3, 3), varied(m, x, 4, 4, 2), align_corners=True),
    ),
    "padded channels": (
        {"reflect-1d-channels": 5},
        6,
        ("pad", lambda x, y: y.shape[1]),
        lambda m, x: F.pad(m.fc(x)[None], (1, 1), "reflect"),
    ),
    "pooled channels": (
        {"fractional-pool-channels": 5},
        6,
        ("fractional_max_pool2d_with_indices", lambda x, y: len(x)),
        lambda m, x: F.fractional_max_pool2d(varied(m, x, 7, 7), 2, 3, return_indices=True),
    ),
}
if demands.FUSES_3D_ATTENTION:
    SPLITS["3-d"] = ({"attention-heads": 5}, 6, HEADS, lambda m, x: attention(*[varied(m, x, 3, 4)] * 3))


@pytest.mark.many_cases
@pytest.mark.parametrize("name", SPLITS)
def test_the_pieces_are_under_the_limit(name):
    limits, first, kernel, body = SPLITS[name]
    model = Net(body)
    patched, report = fxguard.transform(
        model, X[:2], batch=12, mode="train", settings={"FXG401.limits": limits}, **CUDA
    )
    assert list(report.failing) == list(range(first, 13)) and report.ok and report.parity_holds, report
    same(step(patched, rows(X, first - 1)), step(model, rows(X, first - 1)), exact=True)
    with Kernel(*kernel) as pieces:
        patched(*rows(X, 23))
    assert len(pieces.amounts) > 1 and max(pieces.amounts) <= max(limits.values())
    same(step(patched, rows(X, 23)), step(model, rows(X, 23)))


@pytest.mark.many_cases
@pytest.mark.parametrize("name", SPLITS)
def test_the_backend_repairs_from_the_same_size(name):
    limits, first, _, body = SPLITS[name]
    model = Net(body)
    compiled = compile_for_cuda(model, limits)
    for size, found in ((first - 1, []), (first, ["FXG401"])):
        same(step(model, rows(X, size), compiled.forward), step(model, rows(X, size)))
        assert codes(fxguard.backend_report()) == found


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["all pairs", "differences", "grouped heads", "eigh"])
def test_a_patched_model_compiles_whole(name):
    limits, _, _, body = SPLITS[name]
    model = Net(body)
    patched, _ = fxguard.transform(model, X[:2], batch=12, mode="train", settings={"FXG401.limits": limits}, **CUDA)
    patched(X)  # a repair inside a lambda is put in place at its first call, which Dynamo cannot trace
    torch.compiler.reset()
    compiled = torch.compile(patched, backend="aot_eager", dynamic=True, fullgraph=True)
    same(step(patched, rows(X, 9), compiled.forward), step(model, rows(X, 9)))


def test_cdist_by_matmul_is_never_cut():
    model = Net(lambda m, x: torch.cdist(m.fc(x), x))
    patched, report = fxguard.transform(model, X, batch=40, settings={"FXG401.limits": {"cdist-distances": 99}}, **CUDA)
    assert list(report.failing) == list(range(10, 26)) and report.ok, report
    with Kernel(*DISTANCES) as calls:
        patched(*rows(X, 26))
    assert calls.amounts == [26 * 26]


def one_large_row(m, x):
    return F.pad(m.fc(x)[None, None], (1, 1, 0, 0), "replicate")


@pytest.mark.parametrize(
    "body", [one_large_row, lambda m, x: torch.linalg.eigvalsh(x.view(-1, 2, 2), out=x.new_empty(len(x), 2))]
)
def test_what_cannot_be_cut_is_reported_without_a_repair(body):
    settings = {"FXG401.limits": {"replicate-2d": 20, "eigvalsh": 5}}
    _, report = fxguard.transform(Net(body), X, batch=12, mode="eval", settings=settings, **CUDA)
    assert list(report.remaining) == list(range(6, 13)), report
    assert [(finding.fixed, finding.repair) for finding in report.findings] == [(False, "")]


def test_the_backend_warns_of_what_it_cannot_cut():
    with pytest.warns(UserWarning, match="FXG401.*cannot split"):
        compile_for_cuda(Net(one_large_row), {"replicate-2d": 20})(*rows(X, 6))
    assert not fxguard.backend_report().findings


@pytest.mark.many_cases
@pytest.mark.parametrize("mode", ["eval", "both"])
@pytest.mark.parametrize("fast_path", [True, False])
def test_a_repair_that_the_fast_path_would_bypass_is_not_claimed(fast_path, mode):
    layer = nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).bfloat16()
    x = torch.randn(12, 4, 16).bfloat16()
    settings = {"FXG401.limits": {"attention-flash": 5}}
    torch.backends.mha.set_fastpath_enabled(fast_path)
    try:
        patched, report = fxguard.transform(layer, x[:2], batch=12, mode=mode, settings=settings, **CUDA)
        with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            patched.eval()(x)
    finally:
        torch.backends.mha.set_fastpath_enabled(True)
    bypassed = any("native_multi_head" in event.name for event in profile.events())
    assert bypassed == fast_path and report.failing.first == 6
    assert report.ok != bypassed and all(finding.fixed != bypassed for finding in report.findings), report
    assert ("set_fastpath_enabled" in str(report)) == bypassed
