"""A model that treats each row alike is proven from its real run, and no other model is."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensor

import fxguard
from fxguard.core.shortcuts import Declined
from fxguard.record import symbolic
from fxguard.sweep import runner
from support import EXAMPLE, Net

is_small = torch.jit.CompilationUnit("def is_small(x: Tensor) -> bool:\n    return x.size(0) < 300\n").is_small


def check(model, example=EXAMPLE):
    return fxguard.check(model, example, batch=100_000, mode="train", device="cpu")


def test_it_gives_what_a_symbolic_run_gives(monkeypatch):
    def shapes(trace):
        return [[[getattr(n, "formula", n) for n in v.shape] for v in (*c.inputs, *c.outputs)] for c in trace.calls]

    def compared(program, real, among, prove=runner.proof_by_rows):
        proofs.append((prove(program, real, among), symbolic.run_symbolic(program, real.case, among, [real], None)))
        return proofs[-1][0]

    proofs = []
    monkeypatch.setattr(runner, "proof_by_rows", compared)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(16, 4))
    assert check(model, torch.randn(4, 3, 4, 4)).ok
    [(ours, torchs)] = proofs
    assert shapes(ours.trace) == shapes(torchs.trace) and ours.points == torchs.points


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.fc(x) if x.numel() < 280_000 else 1 / 0,
        lambda m, x: m.fc(x) + m.fc.weight,
        lambda m, x: F.layer_norm(m.fc(x), (4, 4)),
        lambda m, x: m.fc(x)[:, :1].flatten(),
        lambda m, x: m.fc(x).cumsum(0),
        lambda m, x: m.fc(x) + m.offset,
        lambda m, x: F.linear(x, x),
        lambda m, x: m.fc(x) if is_small(x) else 1 / 0,
    ],
    ids=["numel", "a long weight", "a norm of all", "an index", "a sum", "an unknown tensor", "pairs", "TorchScript"],
)
def test_no_other_model_is_taken_for_one(body, monkeypatch):
    def noted(*args, prove=runner.proof_by_rows):
        proofs.append(prove(*args))
        return proofs[-1]

    proofs = []
    monkeypatch.setattr(runner, "proof_by_rows", noted)
    fxguard.check(Net(body, offset=torch.ones(4)), EXAMPLE, batch=5, mode="train", device="cpu")
    assert proofs and all(isinstance(proof, Declined) for proof in proofs)


@pytest.mark.slow
def test_torchs_compiler_is_not_imported_for_it():
    script = (
        "import sys, torch, fxguard\n"
        "model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4))\n"
        "print(fxguard.check(model, torch.randn(2, 4)).failing, 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1 False\n"


def test_a_path_that_only_fake_tensors_take_proves_nothing():
    report = check(Net(lambda m, x: m.fc(x) if isinstance(x, FakeTensor) else m.fc(x).view(len(x), -1)))
    assert "0 proven from shapes" in report.scope
