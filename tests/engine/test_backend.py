"""With real Inductor where a test names no other backend."""

import copy
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxguard
from fxguard import models_zoo
from support import Net, codes, is_torch_from, norm_net, rows, same, step

X = torch.randn(4, 4)
FAST = {"backend": "aot_eager"}


@pytest.fixture(autouse=True)
def fresh():
    torch.compiler.reset()


def train(model, call, sizes):
    results = []
    for size in sizes:
        model.zero_grad()
        output = call(*rows(X, size))
        output.square().sum().backward()
        results.append([t.detach().clone() for t in (output, *(p.grad for p in model.parameters()), *model.buffers())])
    return results


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sizes", "options"),
    [pytest.param((1, 4, 1), None, marks=pytest.mark.slow), ((4, *[1] * 10, 3, 5, 6, 7, 8, 9, 10, 11, 1), FAST)],
)
def test_the_backend_trains_at_batch_one_as_transform_does(sizes, options):
    model = norm_net()
    patched, _ = fxguard.transform(copy.deepcopy(model), X, batch=2, device="cpu")
    compiled = torch.compile(model, backend="fxguard", fullgraph=True, options=options)
    with torch._dynamo.config.patch({"recompile_limit" if is_torch_from("2.7") else "cache_size_limit": 3}):
        same(train(model, compiled, sizes), train(patched, patched, sizes))
    report = fxguard.backend_report()
    assert codes(report) == ["FXG101"] and list(report.failing) == [1] and report.findings[0].module == "1"
    assert report.findings[0].location.file == __file__


@pytest.mark.slow
def test_it_works_without_importing_fxguard_and_leaves_others_alone():
    code = """if True:
        import torch
        def fails(model):
            try:
                model(torch.ones(1, 2))
            except Exception as error:
                return "more than 1 value" in str(error)
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(2), torch.nn.GroupNorm(2, 2))
        assert not fails(torch.compile(model, backend="fxguard", options={"backend": "eager"}, dynamic=True))
        assert fails(model) and fails(torch.compile(model, backend="eager"))
    """
    subprocess.run([sys.executable, "-I", "-c", code], check=True)


def test_two_models_that_share_a_graph_keep_their_own_state():
    used, new = norm_net(), norm_net()
    for model, sizes in ((used, (4, 1)), (new, (1,))):
        train(model, torch.compile(model, backend="fxguard", options=FAST), sizes)
    assert not used[0].weight.grad.any() and new[0].weight.grad.any()


def test_inside_a_checkpoint():
    model = Net(
        lambda m, x: checkpoint(m.norm, m.fc(x), use_reentrant=False), norm=nn.BatchNorm1d(4, track_running_stats=False)
    )
    same(torch.compile(model, backend="fxguard", options=FAST)(X[:1]).detach(), torch.zeros(1, 4))


def test_mode_and_options_reach_the_next_backend():
    seen = []

    def spy(graph, inputs, **kwargs):
        seen.append(kwargs)
        return graph

    torch.compile(nn.Tanh(), backend="fxguard", options={"backend": spy, "depth": 3})(X)
    assert seen == [{"options": {"depth": 3}}]
    with pytest.raises(Exception, match="Unrecognized mode"):
        torch.compile(nn.ReLU(), backend="fxguard", mode="nonsense")(X)


@pytest.mark.slow
def test_a_size_limit_is_repaired_once_a_batch_crosses_it():
    model = Net(lambda m, x: F.pad(m.fc(x)[:, None], (1, 1), "reflect"))
    options = {**FAST, "target": "cuda", "settings": {"cuda-limit.limits": {"reflect-1d": 6}}}
    compiled = torch.compile(model, backend="fxguard", options=options, dynamic=True, fullgraph=True)
    same(train(model, compiled, (4, 6)), train(model, model, (4, 6)))
    assert not fxguard.backend_report().findings
    same(train(model, compiled, range(7, 40)), train(model, model, range(7, 40)))
    assert codes(fxguard.backend_report()) == ["FXG401"]


def test_a_stock_module_inside_ddp_is_compiled_for_this_backend_alone():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(norm_net())
        with torch.no_grad():
            assert torch.compile(ddp, backend="fxguard", options=FAST)(X[:1]).isfinite().all()
            for other in (torch.compile(ddp, backend="eager"), ddp):
                with pytest.raises(ValueError, match="more than 1 value"):
                    other(X[:1])
    finally:
        torch.distributed.destroy_process_group()
    assert codes(fxguard.backend_report()) == ["FXG101"]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "sizes", "backend"),
    [
        pytest.param("language_model", (4, 1), "inductor", marks=pytest.mark.slow),
        ("pspnet", (1, 2, 3), "aot_eager"),
        ("dcn", (4, 117), "eager"),
        ("pooled_classifier", (1, 2, 3), "aot_eager"),
        ("face_normals", (2, 3, 4), "aot_eager"),
        ("faster_rcnn", (1, 2), "aot_eager"),
        ("video_scan", (2, 70), "aot_eager"),
    ],
)
def test_repairs_add_no_graph_break(name, sizes, backend):
    entry = models_zoo.load(name)
    options = {"batch": [1, *sizes], "device": "cpu", "mode": "train", **entry.options}
    compiled = fxguard.compile(entry.model, entry.example, fullgraph=True, backend=backend, **options)
    patched = copy.deepcopy(compiled._orig_mod)
    assert compiled.fxguard_report.ok
    with torch.set_grad_enabled(name != "dcn"):  # Dynamo cannot trace that kernel's own backward
        for size in sizes:
            inputs = rows(entry.example, size)
            same(
                *(
                    [compiled(*inputs), patched(*inputs)]
                    if name == "dcn"
                    else [step(compiled, inputs), step(patched, inputs)]
                )
            )


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_with_a_dynamic_batch_stays_finite_at_one(strict):
    patched, _ = fxguard.transform(norm_net(), X, batch=2, device="cpu")
    dynamic = ({0: torch.export.Dim.AUTO},)
    exported = torch.export.export(copy.deepcopy(patched), (X,), dynamic_shapes=dynamic, strict=strict).module()
    for x in (X[:1], X, X[:1]):
        same(exported(x), patched(x))
        same(dict(exported.named_buffers()), dict(patched.named_buffers()))


def test_a_rule_that_raises_is_named_and_the_others_still_repair():
    class Broken(fxguard.rules.Rule):
        code, name = "ACME9", "broken"

        def rewrite(self, node, args, kwargs, target):
            raise IndexError("a bug")

    compiled = torch.compile(norm_net(), backend="fxguard", options={**FAST, "rules": [Broken]})
    assert compiled(X[:1]).isfinite().all()
    report = fxguard.backend_report()
    assert codes(report) == ["FXG101"] and list(report.undecided) == [1] and "ACME9" in report.undecided.reason
