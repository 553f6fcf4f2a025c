"""What the tests share. `hold` keeps every rule to the same promises."""

import copy
import ctypes
import importlib
import io
import pkgutil
import sys
import types
from queue import SimpleQueue

import pytest
import torch
from torch import nn

import fxguard
from fxguard import passes
from fxguard.core import tree
from fxguard.rules import Repair

EXAMPLE = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def is_torch_from(version):
    return torch.__version__ >= f"{version}.0.dev0"


def needs_torch(version):
    """For a test of something that an older torch cannot do, with or without fxguard or as docs/versions.md says."""
    return pytest.mark.skipif(not is_torch_from(version), reason=f"needs torch {version}")


needs_landlock = pytest.mark.skipif(
    sys.platform != "linux" or ctypes.CDLL(None).syscall(444, None, 0, 1) < 1, reason="needs Landlock"
)
needs_script = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")


class Net(nn.Module):
    """A model whose forward is `body(self, *inputs)`, with the given children and attributes."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        self.fc = nn.Linear(4, 4)
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.body(self, *inputs)


def caveats(report):
    """The report's notes, but for those on which forwards stay Python."""
    return [note for note in report.notes if "stays Python" not in note]


def norm_net():
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2))
    model[1].running_mean.normal_()
    model[1].running_var.uniform_(0.5, 2)
    return model


def rows(example, size):
    """The example's rows in turn, each repeat a little different."""
    index = torch.arange(size) % len(tree.tensors(example)[0])

    def take(t):
        shift = torch.arange(size).view(-1, *[1] * (t.dim() - 1)) // len(t) * 0.01
        return t[index] + shift if t.is_floating_point() else t[index]

    return tree.map_tensors(take, example if isinstance(example, tuple) else (example,))


def step(model, inputs, call=None):
    """Outputs, gradients and buffers of one seeded step. The model is left as it was."""
    saved = [buffer.clone() for buffer in model.buffers()]
    torch.manual_seed(0)
    try:
        with torch.set_grad_enabled(model.training):
            outputs = tree.tensors((call or model)(*copy.deepcopy(inputs)))
            live = [
                (t.flatten() * torch.arange(t.numel(), device=t.device).cos()).sum() for t in outputs if t.requires_grad
            ]
            if live:
                sum(live).backward()
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in model.parameters()]
        return [t.detach() for t in outputs], gradients, [buffer.clone() for buffer in model.buffers()]
    finally:
        model.zero_grad()
        for buffer, value in zip(model.buffers(), saved, strict=True):
            buffer.copy_(value)


def fails(model, inputs):
    try:
        return not all(t.isfinite().all() for part in step(model, inputs) for t in part)
    except Exception:
        return True


def same(got, want, exact=False):
    torch.testing.assert_close(got, want, **({"rtol": 0, "atol": 0} if exact else {"rtol": 1e-3, "atol": 1e-4}))


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Spy(types.ModuleType):
    """A queue that runs on fake tensors share too, as they do every module."""

    def __init__(self):
        super().__init__("torch.spy")
        queue = SimpleQueue()
        self.put, self.get, self.qsize = queue.put, queue.get, queue.qsize


def drained(queue):
    """What a model has put in a queue. A list would not do: each run gets its own copy of that."""
    return [queue.get() for _ in range(queue.qsize())]


def repair_classes():
    """The built-in repairs that a model can be given, by name."""
    for info in pkgutil.walk_packages(passes.__path__, f"{passes.__name__}."):
        importlib.import_module(info.name)

    def subclasses(cls):
        return [inner for direct in cls.__subclasses__() for inner in (direct, *subclasses(direct))]

    ours = [cls for cls in subclasses(Repair) if cls.__module__.startswith("fxguard.passes.")]
    # FarExtreme serves trials and a reference, and is never installed.
    return {cls.__name__: cls for cls in ours if cls.__name__[0] != "_" and cls.__name__ != "FarExtreme"}


def codes(report):
    return sorted({finding.code for finding in report.findings})


def hold(model, example, code, failing, repaired=True, right=None, batch=12, **options):
    """Transform, and check the finding, the sizes, the results against `right(model, *inputs)`, and convergence."""
    assert right or not repaired, "a repair's results need an oracle that is not its own reference"
    options = {"batch": batch, "device": "cpu", "mode": "train" if model.training else "eval", **options}
    patched, report = fxguard.transform(model, example, **options)
    assert codes(report) == [code], report
    assert list(report.failing) == list(failing), report
    assert list(report.remaining) == ([] if repaired else list(failing)), report
    assert all(finding.fixed == repaired for finding in report.findings), report
    assert report.parity and report.parity_holds and not report.undecided, report
    if not repaired:
        assert all(finding.suggestion for finding in report.findings)
        return patched, report
    for size in sorted({*report.checked.up_to(12), *list(report.failing)[:2], report.checked.last}):
        inputs = rows(example, size)
        got = step(copy.deepcopy(patched), inputs)
        assert all(t.isfinite().all() for part in got for t in part)
        if size not in report.failing and report.findings[0].severity == "error":
            same(got, step(model, inputs), exact=True)
        else:
            same(got[:2], step(model, inputs, lambda *a: right(model, *a))[:2])
    assert not fxguard.check(patched, example, **options).findings
    return patched, report


def clean(model, example, **options):
    report = fxguard.check(model, example, **{"batch": 12, "device": "cpu", **options})
    assert report.ok and not report.findings, report


def repaired(model, example=EXAMPLE):
    """A run that saw another's state would differ from it, and parity would withdraw the repair."""
    patched, report = fxguard.transform(model, example, batch=3, device="cpu")
    assert list(report.failing) == [1] and report.ok, report
    return patched, report


def stepping(deed):
    """A step that also calls this function."""

    def step(model, batch):
        loss = model(batch).square().sum()
        deed()
        return loss

    return step


def contents_of(folder):
    """All that is in a folder, by path."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}
