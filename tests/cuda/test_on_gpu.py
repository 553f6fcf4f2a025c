"""The zoo, DataParallel and the backend on a GPU. Those that take the `gpu` fixture run on the imitated machine too."""

import copy

import pytest
import torch
from torch import nn

import fxguard
from fxguard import models_zoo
from fxguard.backend import backend
from fxguard.core import tree
from fxguard.isolate import settings
from support import fails, norm_net, rows, same, step


def on_gpu(value, dtype=torch.float32):
    return tree.map_tensors(lambda t: t.to("cuda", dtype if t.is_floating_point() else t.dtype), value)


PRECISIONS = ["fp32", "tf32", "fp16", "bf16"]


@pytest.mark.zoo_on_gpu
@pytest.mark.many_cases
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", models_zoo.names())
def test_parity_for_the_zoo(name, precision, request):
    is_its_turn = models_zoo.names().index(name) % len(PRECISIONS) == PRECISIONS.index(precision)
    if not request.node.get_closest_marker("cuda") and not is_its_turn:
        pytest.skip("the imitated GPU has the CPU's arithmetic, so there each model runs in one precision")
    dtype, entry = {"fp16": torch.float16, "bf16": torch.bfloat16}.get(precision, torch.float32), models_zoo.load(name)
    with settings.restored():
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        _, report = fxguard.transform(
            entry.model.to("cuda", dtype), on_gpu(entry.example, dtype), batch=130, **entry.options
        )
    assert report.parity_holds and {p.device for p in report.parity} == {"cuda:0"}
    assert not any("out of memory" in entry.note for entry in report.parity), report
    (severity,) = {finding.severity for finding in report.findings if finding.code == entry.code}
    has_no_repair = entry.code.startswith("FXG3") and severity == "error"
    assert report.ok != has_no_repair, report


@pytest.mark.cuda
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", ["faster_rcnn", "pspnet", "pooled_classifier"])
def test_real_data_parallel(name, training):
    entry = models_zoo.load(name)
    wrapped = nn.DataParallel(entry.model.cuda(), device_ids=[0, 0, 0, 0])
    patched, report = fxguard.transform(wrapped, on_gpu(entry.example), batch=16)
    assert report.replicas == 4 and 13 in report.failing and report.ok
    outputs = tree.tensors(patched.train(training)(*on_gpu(rows(entry.example, 13))))
    assert len(outputs[0]) == 13 and all(t.is_cuda and t.isfinite().all() for t in outputs)


@pytest.mark.libraries
@pytest.mark.usefixtures("gpu")
def test_deeplab_is_repaired_with_defaults(request):
    models = pytest.importorskip("torchvision.models")
    # The imitated GPU has a CPU's speed.
    side, options = (224, {}) if request.node.get_closest_marker("cuda") else (24, {"batch": 3, "mode": "train"})
    model, x = models.get_model("deeplabv3_resnet50", weights_backbone=None), torch.randn(2, 3, side, side)
    for example in (x, x.cuda()):
        _, report = fxguard.transform(model.to(example.device), example, **options)
        assert list(report.failing) == [1] and report.ok, report
        assert any(entry.device == "cuda:0" and entry.size == 1 and not entry.skipped for entry in report.parity)


@pytest.mark.cuda
def test_the_backend_under_inductor():
    model, x = norm_net().cuda(), torch.randn(4, 4, device="cuda")
    patched, _ = fxguard.transform(copy.deepcopy(model), x, batch=4)
    compiled = torch.compile(model, backend=backend, fullgraph=True)  # its name needs an installed package
    for size in (1, 4, 1):
        same(step(compiled, (x[:size],)), step(patched, (x[:size],)))


@pytest.mark.many_cases
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize(
    ("name", "size"), [("point_cloud", 1), ("dcn", 117), ("window_attention", 64), ("faster_rcnn", 1)]
)
def test_no_repair_waits_for_the_gpu(name, size):
    entry = models_zoo.load(name)
    patched, _ = fxguard.transform(
        entry.model.cuda(), on_gpu(entry.example), batch=[size], mode="train", **entry.options
    )
    inputs = on_gpu(rows(entry.example, size))
    assert not fails(patched, inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        patched(*inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
