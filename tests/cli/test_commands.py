import os
import signal
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from fxguard import Report
from fxguard.cli import sources
from fxguard.cli.main import main
from fxguard.cli.request import Request
from fxguard.errors import UsageError
from projects import run as fxguard

MODELS = """
import os, time, torch
from torch import nn

def normed(width=4):
    print("a print of the model's own")
    return nn.Sequential(nn.Linear(width, 3), nn.BatchNorm1d(3))

class Awkward(nn.Linear):
    def __init__(self, how):
        super().__init__(4, 4)
        self.how = how

    def forward(self, x):
        if len(x) == 5:
            print("stuck", flush=True)
            os._exit(9) if self.how == "dies" else time.sleep(600)
        return super().forward(x[x[:, 0] < 99])

instance = nn.Linear(4, 4)
def pair(): return nn.Linear(4, 4), torch.ones(2, 4)
def broken(): raise KeyError("no config")
"""


@pytest.fixture(autouse=True)
def models(project, tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(MODELS)
    (tmp_path / "bad_import.py").write_text("import not_installed_anywhere")
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_nets", None)


def test_help_does_not_import_torch():
    status, out, err = fxguard("check --help", PYTHONPROFILEIMPORTTIME="1")
    assert status == 0 and "--dataset-size" in out and " click" in err and " torch" not in err


def test_report_repairs_saves_and_keeps_prints_out_of_standard_output(tmp_path):
    status, out, err = fxguard("report my_nets:normed -a width=6 -i 6 -b 1..8 -f json --save patched.pt", is_fresh=True)
    report = Report.from_json(out)
    assert status == 0 and list(report.failing) == [1] and report.ok and "a print of" in err
    assert report.findings[0].location.file.endswith("my_nets.py")
    assert torch.load(tmp_path / "patched.pt", weights_only=False)(torch.ones(1, 6)).shape == (1, 3)


@pytest.mark.slow
def test_will_my_run_survive(tmp_path):
    status, out, _ = fxguard(
        "check zoo:dcn --dataset-size 50037 --batch 128 --mode eval -o a.html -o a.sarif", PYTHONIOENCODING="cp437"
    )
    assert status == 1 and "The last step of each epoch has 117 samples" in out and "a batch size of 64" in out
    assert (tmp_path / "a.html").read_text("utf-8").startswith("<!doctype") and "FXG102" in (
        tmp_path / "a.sarif"
    ).read_text()


@pytest.mark.slow
def test_undecided_has_its_own_status():
    status, out, _ = fxguard("check my_nets.py:Awkward -a dies -i 4 -b 6-99 --time-limit 0")
    assert status == 3 and "Undecided" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "words"),
    [("dies", "kills the interpreter (exit status 9) at batch 5"), ("hangs", "hangs (no result after 3 s) at batch 5")],
)
def test_a_model_that_hangs_or_dies_is_reported_with_the_size(how, words, tmp_path):
    status, out, _ = fxguard(f"report my_nets.py:Awkward -a how={how} -i 4 -b 8 --timeout 3 --save p.pt")
    assert status == 1 and words in out and len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_leaves_no_file(tmp_path):
    line = ["report", "my_nets.py:Awkward", "-a", "hangs", "-i", "4", "-b", "8", "--save", "p.pt", "-o", "r.json"]
    restore = lambda: signal.signal(signal.SIGINT, signal.default_int_handler)  # noqa: E731
    with subprocess.Popen(
        [sys.executable, "-m", "fxguard", *line], stderr=subprocess.PIPE, start_new_session=True, preexec_fn=restore
    ) as process:
        assert process.stderr.readline() == b"stuck\n"
        os.killpg(process.pid, signal.SIGINT)
        assert process.stderr.read() == b"fxguard: interrupted\n" and process.wait() == 130
    assert len(list(tmp_path.iterdir())) == 2


def test_a_shape_that_already_holds_a_batch_is_pointed_out():
    status, _, err = fxguard("check zoo:pspnet -i 8x3x12x12")
    assert status == 2 and "write Bx3x12x12" in err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-b 0", "start at 1"),
        ("-b 99999999999", "past the limit"),
        ("-o nowhere/r.json", "no folder"),
        ("-o same.pt --save same.pt", "different files"),
        ("--dataset-size 10", "pass --batch"),
        ("--set gradient", "RULE.SETTING=VALUE"),
        ("--select nonsense", "unknown rule"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_built(flags, words):
    status, out, err = fxguard(f"report my_nets:normed -i 4 {flags}")
    assert (status, out) == (2, "") and words in err and "a print of" not in err


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("missing.py:net", "no file"),
        ("missing.module:net", "no module"),
        ("my_nets:absent", "no attribute 'absent'.*normed"),
        ("bad_import.py:net", "not_installed_anywhere.*bad_import.py:1"),
        ("my_nets:broken", "KeyError.*my_nets.py"),
        ("my_nets:Awkward", "--arg"),
        ("my_nets:instance", "pass --input"),
        ("my_nets:MODELS", "no attribute"),
        ("zoo:nope", "pspnet"),
    ],
)
def test_a_model_that_cannot_be_built_is_named(model, words):
    with pytest.raises(UsageError, match=words):
        sources.load(Request(model, repair=False))


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(UsageError, match="pip install timm"):
        sources.load(Request("timm:resnet18", repair=False))


def test_weights_load_safely():
    torch.save({"state_dict": {"module.weight": torch.ones(4, 4), "module.bias": torch.ones(4)}}, "good.pt")
    torch.save({"weight": torch.ones(1)}, "other.pt")
    torch.save(torch.nn.Linear(4, 4), "whole.pt")
    assert sources.load(Request("my_nets:pair", False, weights="good.pt")).model.bias.tolist() == [1] * 4
    for path, words in (("other.pt", "do not match"), ("whole.pt", "runs no code")):
        with pytest.raises(UsageError, match=words):
            sources.load(Request("my_nets:pair", False, weights=path))


@pytest.mark.parametrize(
    ("line", "words"),
    [("rules", "tail-split"), ("zoo", "pspnet"), ("explain fxg101", "running statistics"), ("--version", "fxguard 0.")],
)
def test_the_small_commands(line, words):
    result = CliRunner().invoke(main, line.split())
    assert (
        result.exit_code == 0
        and words in " ".join(result.output.split())
        and max(map(len, result.output.splitlines())) <= 80
    )


TRAINING = """
import torch, torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

def build(): return torch.nn.Linear(4, 1)
def loader(): return DataLoader(TensorDataset(torch.randn(9, 4), torch.rand(9)), 4)
def loss(output, target): return F.binary_cross_entropy_with_logits(output.squeeze(), target)
def step(model, batch): return model(batch).std(0).sum()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "code", "line"),
    [
        ("--loader my-job.py:loader --loss my-job.py:loss", "FXG201", 7),
        ("-i 4 -b 4 --step my-job.py:step", "FXG302", 8),
    ],
)
def test_a_loader_a_loss_and_a_step_are_named_like_a_model(flags, code, line, tmp_path):
    (tmp_path / "my-job.py").write_text(TRAINING)
    status, out, _ = fxguard(f"report my-job.py:build {flags} -f json")
    (finding,) = Report.from_json(out).findings
    assert status == 1 and (finding.code, finding.location.line, list(finding.sizes)) == (code, line, [1])


@pytest.mark.parametrize(
    ("flags", "words"), [("--loss mse", "cannot read --loss 'mse'"), ("--loader a:b -i 4", "cannot go with --input")]
)
def test_bad_flags_for_a_step_name_their_cause(flags, words):
    result = CliRunner().invoke(main, ["check", "my_nets:instance", *flags.split()])
    assert result.exit_code == 2 and words in result.stderr


def test_a_loader_that_is_none_is_refused():
    with pytest.raises(UsageError, match="gives a tuple, not a DataLoader"):
        sources.load(Request("my_nets:instance", False, loader="my_nets:pair"))
