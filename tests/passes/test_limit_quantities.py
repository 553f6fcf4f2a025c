"""Each limit is applied to what its kernel counts, and only where that kernel runs."""

import pytest
import torch
import torch._dynamo
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxguard
from fxguard.passes.cuda_limit import demands
from limit_support import CUDA, X, attention, compile_for_cuda, spread
from support import Net, codes, rows

MOST = 3_500_000  # past the highest limit below


def failing(body, mode="eval", device="cpu", batch=MOST, **parts):
    report = fxguard.check(Net(body, **parts).to(device), X.to(device), batch=batch, mode=mode, **CUDA)
    assert not report.undecided and set(codes(report)) <= {"FXG401", "FXG403"}, report
    return report.failing


def sample(m, x, side, channels=1, dtype=torch.float32):
    image, grid = spread(m, x, channels, 2, 2), spread(m, x, side, side, 2)
    return F.grid_sample(image.to(dtype), grid.to(dtype), align_corners=True)


def half_attention(m, x, **options):
    return attention(*[spread(m, x, 2, 2, 8).bfloat16()] * 3, **options)


def shrink(m, x, channels):
    image = spread(m, x, channels, 32, 32).contiguous(memory_format=torch.channels_last)
    return F.interpolate(image, size=2, mode="bilinear")


DIRECT = {"compute_mode": "donot_use_mm_for_euclid_dist"}
MASK = torch.ones(2, 2, dtype=torch.bool)
# The first batch size that fails in eval and in training, or 0 if none does.
FIRST_FAILURES = {
    "3x3 grid": (lambda m, x: sample(m, x, 3), 1_376_236, 1_376_236),
    "16x16 grid": (lambda m, x: sample(m, x, 16), 65_536, 65_536),
    "too many channels for cuDNN": (lambda m, x: sample(m, x, 16, channels=1025), 0, 0),
    "too many elements for cuDNN": (lambda m, x: sample(m, x, 128), 0, 0),
    "bf16 grid": (lambda m, x: sample(m, x, 16, dtype=torch.bfloat16), 0, 0),
    "cdist, p=3": (lambda m, x: torch.cdist(m.fc(x), x.new_ones(50_000, 4), p=3), 42_950, 42_950),
    "cdist, batch second": (lambda m, x: torch.cdist(x.new_ones(50_000, 4), m.fc(x), p=1), 42_950, 42_950),
    "cdist, all pairs": (lambda m, x: torch.cdist(m.fc(x), x, p=1), 46_341, 46_341),
    "cdist, few columns": (lambda m, x: torch.cdist(m.fc(x), x.new_ones(8, 4), p=1), 0, 0),
    "cdist by matmul": (lambda m, x: torch.cdist(m.fc(x), x.new_ones(50_000, 4)), 0, 0),
    "cdist, no matmul": (lambda m, x: torch.cdist(m.fc(x), x.new_ones(50_000, 4), **DIRECT), 42_950, 42_950),
    "cdist, 25 rows": (lambda m, x: torch.cdist(spread(m, x, 25, 1), x.new_ones(25, 1)), 3_435_974, 3_435_974),
    "cdist, 26 rows": (lambda m, x: torch.cdist(spread(m, x, 26, 1), x.new_ones(25, 1)), 0, 0),
    "cdist, batched": (lambda m, x: torch.cdist(spread(m, x, 128, 256), x.new_ones(256, 256), p=1.5), 65_536, 257),
    "cdist, p=0": (lambda m, x: torch.cdist(spread(m, x, 128, 256), x.new_ones(256, 256), p=0), 65_536, 65_536),
    "flash": (half_attention, 65_536, 65_536),
    "a mask rules flash out": (lambda m, x: half_attention(m, x, attn_mask=MASK), 0, 65_536),
    "a mask and dropout": (lambda m, x: half_attention(m, x, attn_mask=MASK, dropout_p=0.1), 65_536, 65_536),
    "fp32 rows": (lambda m, x: attention(*[spread(m, x, 2, 2, 8)] * 3), 0, 0),
    "heads": (lambda m, x: attention(*[spread(m, x, 2, 8)[None]] * 3), 65_536, 65_536),
    "fp64 heads": (lambda m, x: attention(*[spread(m, x, 2, 8)[None].double()] * 3), 0, 0),
    "eigh": (lambda m, x: torch.linalg.eigh(spread(m, x, 2, 1, 1)).eigenvalues, 32_768, 32_768),
    "padded channels": (lambda m, x: F.pad(m.fc(x), (1, 1), "reflect"), 0, 65_536),
    "pooled channels": (lambda m, x: F.fractional_max_pool2d(spread(m, x, 4, 4), 2, 2), 65_536, 65_536),
    "pooled indices": (lambda m, x: F.fractional_max_pool2d(spread(m, x, 1, 4, 4), 2, 2, None, True), 65_536, 65_536),
    "large input": (lambda m, x: shrink(m, x, 16), 131_072, 131_072),
    "large input, few channels": (lambda m, x: shrink(m, x, 8), 0, 0),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", FIRST_FAILURES)
def test_the_first_size_that_fails(name):
    body, *first = FIRST_FAILURES[name]
    assert [failing(body, mode).first for mode in ("eval", "train")] == first


def test_3d_attention_counts_where_this_torch_fuses_it():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        attention(*[torch.randn(7, 8, 16)] * 3)
    fused = any("flash" in event.name for event in profile.events())
    assert failing(lambda m, x: attention(*[spread(m, x, 2, 8)] * 3)).first == (65_536 if fused else 0)


@pytest.mark.slow
def test_older_versions_of_torch_escape_some_limits(monkeypatch):
    monkeypatch.setattr(demands, "FUSES_3D_ATTENTION", False)
    monkeypatch.setattr(demands, "BATCHES_LARGE_MATRICES", False)
    assert not failing(lambda m, x: attention(*[spread(m, x, 2, 8)] * 3))
    assert [failing(lambda m, x: torch.linalg.eigvalsh(spread(m, x, n, n))).first for n in (32, 33)] == [65_536, 0]


@pytest.mark.parametrize(
    ("started", "capability", "cudnn", "prefers"),
    [(True, (9, 0), 91900, True), (True, (8, 0), 91900, False), (True, (9, 0), 91002, False), (False, None, 0, False)],
)
def test_flash_is_spared_only_on_a_gpu_known_to_prefer_cudnn(started, capability, cudnn, prefers, monkeypatch):
    monkeypatch.setattr(demands, "_CUDNN_TAKES_ANY_ROWS", True)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: started)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability or pytest.fail("it starts CUDA"))
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    assert demands.prefers_cudnn_attention(torch.device("cuda")) == prefers
    monkeypatch.setattr(demands, "_CUDNN_TAKES_ANY_ROWS", False)
    assert not demands.prefers_cudnn_attention(torch.device("cuda"))


@pytest.mark.parametrize(("width", "severity"), [(8, "warning"), (12, "error")])
def test_such_a_gpu_gets_a_warning_for_heads_that_cudnn_takes(width, severity, monkeypatch):
    monkeypatch.setattr(demands, "prefers_cudnn_attention", lambda _: True)
    model = Net(lambda m, x: attention(*[spread(m, x, 2, 2, width).bfloat16()] * 3))
    assert [f.severity for f in fxguard.check(model, X, batch=70_000, mode="eval", **CUDA).findings] == [severity]


def reflect(x):
    return F.pad(x[:, None], (1, 1), "reflect")[:, 0, :4]


def written_in_place(m, x):
    result = torch.zeros_like(x)
    result[:] = reflect(m.fc(x))
    return result


def put_aside(m, x):
    m.penalty = reflect(m.fc(x)).sum()
    return m.fc(x)


FLOWS = {
    "after a weight": (lambda m, x: reflect(m.fc(x)), True),
    "written in place": (written_in_place, True),
    "put aside for the loss": (put_aside, True),
    "raw input": (lambda m, x: m.fc(reflect(x)), False),
    "typed like a weight": (lambda m, x: m.fc(reflect(x.double().type_as(m.fc.weight))), False),
    "frozen weight": (lambda m, x: m.fc(reflect(m.frozen(x))), False),
    "detached before": (lambda m, x: m.fc(reflect(m.fc(x).detach())), False),
    "detached after": (lambda m, x: m.fc(reflect(m.fc(x)).tanh().detach()), False),
    "only its indices": (lambda m, x: m.fc(x) * reflect(m.fc(x)).max(1)[1][:, None], False),
}


def frozen():
    return nn.Linear(4, 4).requires_grad_(False)


@pytest.mark.many_cases
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("name", FLOWS)
def test_a_backward_limit_counts_only_where_a_gradient_flows(name, device):
    body, flows = FLOWS[name]
    assert failing(body, "train", device, frozen=frozen()).first == (65_536 if flows else 0)


def test_no_gradient_flows_in_a_no_grad_block():
    def body(m, x):
        with torch.no_grad():
            x = reflect(m.fc(x))
        return m.fc(x)

    assert not failing(body, "train")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_gradient_flows_through_a_checkpoint(reentrant):
    assert failing(lambda m, x: checkpoint(reflect, m.fc(x), use_reentrant=reentrant) * 2, "train").first == 65_536


def test_fp16_batch_norm_without_a_gradient_cannot_overflow_one():
    norm = nn.BatchNorm1d(2, affine=False)
    assert not failing(lambda m, x: m.norm(x.view(-1, 2, 2).half()), "train", norm=norm)
    assert failing(lambda m, x: m.norm(m.fc(x).view(-1, 2, 2).half()), "train", norm=norm).first == 880_802


def attend(m, x):
    tokens = (x * m.fc.bias)[None]  # which stay in fp32 under autocast
    return m.attention(tokens, tokens, tokens, need_weights=False)[0][0]


def attend_under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return attend(m, x)


def attend_without_autocast(m, x):
    with torch.autocast("cpu", enabled=False):
        return attend(m, x)


def test_autocast_counts_as_it_was_at_the_call():
    layer = nn.MultiheadAttention(4, 1)
    assert not failing(attend, "train", attention=layer)
    assert failing(attend_under_autocast, "train", attention=layer).first == 65_536
    with torch.autocast("cpu", torch.bfloat16):
        assert failing(attend, "train", attention=layer).first == 65_536
        assert not failing(attend_without_autocast, "train", attention=layer)


def test_autocast_for_cuda_counts_in_a_run_on_the_cpu():
    torch.set_autocast_enabled("cuda", True)  # as torch.autocast("cuda") does on a machine with a GPU
    try:
        assert failing(attend, "train", attention=nn.MultiheadAttention(4, 1)).first == 65_536
    finally:
        torch.set_autocast_enabled("cuda", False)


@pytest.mark.parametrize(
    "name", ["after a weight", "written in place", "raw input", "detached after", "only its indices"]
)
def test_the_backend_follows_the_gradient(name):
    body, flows = FLOWS[name]
    compile_for_cuda(Net(body), {"reflect-1d": 5})(*rows(X, 6))
    assert bool(fxguard.backend_report().findings) == flows


@pytest.mark.slow
def test_the_backend_sees_an_autocast_inside_forward():
    model = Net(attend_under_autocast, attention=nn.MultiheadAttention(4, 1))
    compile_for_cuda(model, {"attention-backward": 5})(*rows(X, 6))
    assert codes(fxguard.backend_report()) == ["FXG401"]
