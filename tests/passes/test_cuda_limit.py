"""The logic of the CUDA repairs, on the CPU: with the real limits from shapes, and with lowered limits for real."""

import json
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

import fxguard
from fxguard.passes.batch_norm import cudnn
from fxguard.passes.batch_norm.large import WideBatchNorm
from fxguard.passes.cuda_limit import measure
from fxguard.rules import limits
from support import Net, clean, codes, rows, same, step

X = torch.randn(4, 4)
CUDA = {"target": "cuda", "device": "cpu", "mode": "train"}


def image(m, x):
    return m.fc(x).view(-1, 2, 2, 1).expand(-1, 2, 2, 2).contiguous()


def self_attention(m, x):
    tokens = m.fc(x).view(-1, 2, 2).transpose(0, 1)
    padding, by_head = F.pad(x[:, :1] > 0, (1, 0)), torch.zeros(2 * len(x), 2, 2, dtype=torch.bool)
    return m.attention(tokens, tokens, tokens, padding, need_weights=False, attn_mask=by_head)[0]


OPS = {
    "attention-dropout": (
        1,
        lambda m, x: F.scaled_dot_product_attention(*[image(m, x)] * 3, x.view(-1, 1, 2, 2), 1e-9),
    ),
    "attention-dropout ": (1, self_attention),
    "reflect-1d": (1, lambda m, x: F.pad(m.fc(x)[:, None], (1, 1), "reflect")),
    "reflect-2d": (8, lambda m, x: F.pad(image(m, x), (1, 1, 0, 0), mode="reflect")),
    "replicate-2d": (16, lambda m, x: F.pad(image(m, x), (1, 1, 0, 0), mode="replicate")),
    "bilinear": (32, lambda m, x: F.interpolate(image(m, x), scale_factor=2, mode="bilinear")),
    "nearest": (32, lambda m, x: F.interpolate(image(m, x).contiguous(memory_format=torch.channels_last), (4, 4))),
    "fractional-pool": (1, lambda m, x: F.fractional_max_pool2d(image(m, x).repeat(1, 1, 2, 2), 2, 2)),
    "eigvalsh": (1, lambda m, x: torch.linalg.eigvalsh(m.fc(x).view(-1, 2, 2))),
    "grid-sample": (1, lambda m, x: F.grid_sample(image(m, x), image(m, x).tanh(), align_corners=True)),
    "cdist-backward-distances": (4, lambda m, x: torch.cdist(x, m.fc.weight, p=1)),
}


class Largest(TorchFunctionMode):
    def __init__(self, name):
        super().__init__()
        self.name, self.sizes = name, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") == self.name:
            self.sizes.append((*args, *(kwargs or {}).values())[0].numel())
        return func(*args, **(kwargs or {}))


@pytest.mark.many_cases
@pytest.mark.parametrize("name", OPS)
def test_an_op_is_split_under_a_lowered_limit(name):
    per_row, body = OPS[name]
    model = Net(body, attention=nn.MultiheadAttention(2, 2, dropout=1e-9))
    settings = {"cuda-limit.limits": {name.strip(): 5 * per_row}}
    patched, report = fxguard.transform(model, X, batch=24, settings=settings, **CUDA)
    assert codes(report) == ["FXG401"] and list(report.failing) == list(range(6, 25)) and report.ok, report
    op = fxguard.emit.patch.repairs_in(patched.attention if name.endswith(" ") else patched)[0].op
    with Largest(op) as allowed:
        model(*rows(X, 5))
    with Largest(op) as pieces:
        patched(*rows(X, 23))
    assert len(pieces.sizes) > 4 and max(pieces.sizes) <= allowed.sizes[0]
    same(step(patched, rows(X, 23)), step(model, rows(X, 23)))


def test_the_real_limits_are_predicted_without_a_gpu():
    model = nn.Sequential(nn.Conv2d(1, 64, 1), nn.Upsample(scale_factor=16, mode="bilinear"))
    _, report = fxguard.transform(model, torch.randn(1, 1, 16, 16), batch=10**6, **CUDA)
    assert report.failing.first == 512 and report.ok and report.findings[0].evidence == "predicted"
    assert any(entry.skipped for entry in report.parity) and any("made to act" in entry.note for entry in report.parity)
    clean(model, torch.randn(1, 1, 16, 16), batch=10**6, **{**CUDA, "target": "cpu"})
    clean(model, torch.randn(1, 1, 16, 16), batch=10**6, **{**CUDA, "mode": "eval"})


def test_a_probe_can_show_a_limit_gone(tmp_path):
    path = tmp_path / "limits.json"
    path.write_text(json.dumps({"gpu": "a GPU", "torch": "2", "limits": {"eigvalsh": None}}))
    model = Net(OPS["eigvalsh"][1])
    assert fxguard.check(model, X, batch=70_000, **CUDA).failing.first == 65_536
    clean(model, X, batch=70_000, settings={"cuda-limit.limits": path}, **CUDA)


@pytest.mark.parametrize(("real", "found"), [(1000, 1000), (300, 300), (10**9, None)])
def test_the_probe_confirms_lowers_or_lifts_a_limit(real, found):
    assert measure.measure("eigvalsh", 1000, lambda _, n: "works" if n <= real else "fails") == found


def test_every_limit_has_a_probe_that_runs():
    assert set(measure.PROBES) == set(limits.table())
    small = {name: p for name, p in measure.PROBES.items() if p.elements < 2**20}
    assert {measure.attempt(p, 2, "cpu") for p in small.values()} == {"works"}


def cloud(dtype=torch.float32):
    return Net(lambda m, x: m.norm(m.fc(x).view(-1, 2, 2).to(dtype)), norm=nn.BatchNorm1d(2))


def test_fp16_batch_norm_past_its_limit_is_computed_whole_in_fp32():
    assert fxguard.check(cloud(torch.float16), X, batch=10**6, **CUDA).failing.first == 880_802
    model = cloud(torch.float16)
    patched, report = fxguard.transform(model, X, batch=12, settings={"FXG403.limits": {"batch-norm-rows": 6}}, **CUDA)
    assert list(report.failing) == list(range(7, 13)) and report.ok, report
    wide = step(model, rows(X, 12), lambda x: model.norm(model.fc(x).view(-1, 2, 2).half().float()).half())
    same(step(patched, rows(X, 12)), wide, exact=True)


def test_the_reference_for_fp16_batch_norm_rounds_its_gradient_once():
    x = torch.randn(8, 2, 2).half().requires_grad_()
    upstream = (100 + torch.randn(8, 2, 2)).half()  # BatchNorm cancels what all rows share
    reference = WideBatchNorm(1, 1).reference(None, F.batch_norm, x, None, None, training=True)
    wide = F.batch_norm(x.double(), None, None, training=True).half()
    torch.testing.assert_close(torch.autograd.grad(reference, x, upstream), torch.autograd.grad(wide, x, upstream))


def test_when_cudnn_refuses_buffers_move_once_and_it_warns_once(monkeypatch):
    model = cloud()
    patched, report = fxguard.transform(model, X, batch=12, settings={"FXG403.limits": {"batch-norm-cudnn": 6}}, **CUDA)
    assert not report.failing and [(f.severity, f.fixed) for f in report.findings] == [("warning", True)]
    want = step(model, rows(X, 12))

    def refusing(x, weight, bias, mean, *args):
        mean.add_(1)
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")

    monkeypatch.setattr(torch, "batch_norm", refusing)
    cudnn._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            same(step(patched, rows(X, 12)), want)
    assert [str(w.message)[:13] for w in caught] == ["cuDNN refused"]


def test_a_safe_batch_norm_never_carries_on_with_statistics_that_cudnn_has_spoilt(monkeypatch):
    model = Net(lambda m, x: m.norm(x), norm=nn.BatchNorm1d(4))
    patched, _ = fxguard.transform(model, X, batch=3)
    many = rows(X, cudnn.MOST_SURE_ROWS + 1)
    want = step(model, many)

    def refusing(x, weight, bias, mean, *args):
        mean.add_(1)
        raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")

    monkeypatch.setattr(torch, "batch_norm", refusing)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        same(step(patched, many), want)
    with pytest.raises(RuntimeError, match="INTERNAL_ERROR"):  # as the original does
        patched(X)
