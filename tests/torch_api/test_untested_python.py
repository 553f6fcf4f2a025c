"""On a Python whose bytecode has not been tested, faults are found, and the report says why none is repaired."""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fxguard
from fxguard import models_zoo
from fxguard.emit import interpreter
from fxguard.errors import PatchError
from support import Net, norm_net, same

X = torch.randn(4, 4)
THIS_PYTHON = "Python {}.{}".format(*sys.version_info)
ROOT = Path(__file__).parents[2]


@pytest.fixture
def untested(monkeypatch):
    return lambda: monkeypatch.setattr(interpreter, "TESTED", ((3, 9),))


# The rules that try a repair to find their fault, and one each with a kernel, with state and with another axis.
MODELS = [
    "casting_encoder", "feature_extractor", "pooled_classifier", "early_exit", "experts", "point_cloud", "video_scan",
    "lstm_tagger", "patch_critic",
]  # fmt: skip


@pytest.mark.many_cases
@pytest.mark.parametrize("name", MODELS)
def test_the_zoos_faults_are_found_and_not_repaired(name, untested):
    entry = models_zoo.load(name)
    options = {"batch": [1, 2, 3, 5, 66], "mode": "train", "device": "cpu", **entry.options}
    if "axes" in options:
        options["batch"] = 2
    wanted = fxguard.check(entry.model, entry.example, **options)
    untested()
    _, report = fxguard.transform(entry.model, entry.example, **options)
    assert report.failing == report.remaining == wanted.failing and (wanted.ok or not report.ok), report
    assert [note for note in report.notes if THIS_PYTHON in note]
    assert not any(finding.fixed for finding in report.findings) and "own error" not in report.undecided.reason
    assert entry.code in {finding.code for finding in report.findings}
    assert all(THIS_PYTHON in finding.not_repaired for finding in report.findings if finding.repair)


def test_a_squeeze_whose_harm_only_a_repair_could_show_is_undecided(untested):
    model = Net(lambda m, x: m.fc(x).squeeze().cumsum(0).view(-1, 4))
    untested()
    report = fxguard.check(model, X, batch=4, ignore="leak", device="cpu")
    assert list(report.undecided) == [1], report


def test_the_result_is_still_a_drop_in(untested):
    untested()
    patched, report = fxguard.transform(model := norm_net().eval(), X, batch=4)
    assert isinstance(patched, torch.fx.GraphModule) and THIS_PYTHON in " ".join(str(report).split())
    same(patched(X), model(X), exact=True)


def test_a_saved_repair_is_refused_with_the_reason(untested):
    torch.save(fxguard.transform(norm_net(), X, batch=4)[0], file := io.BytesIO())
    untested()
    with pytest.raises(PatchError, match=THIS_PYTHON):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.slow
def test_the_library_that_edits_bytecode_need_not_import():
    code = """if True:
        import sys, torch
        from fxguard.emit import interpreter
        interpreter.TESTED, sys.modules["bytecode"] = ((3, 9),), None
        import fxguard
        assert list(fxguard.transform(torch.nn.BatchNorm1d(4), torch.randn(4, 4), batch=4)[1].remaining) == [1]
    """
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_each_python_that_counts_as_tested_is_tested():
    versions = " ".join(f"{major}.{minor}" for major, minor in interpreter.TESTED)
    assert f"PYTHONS ?= {versions}\n" in (ROOT / "Makefile").read_text("utf-8")
