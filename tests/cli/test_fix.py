"""`fxguard fix`. Most of these call the worker's half in this process, which saves importing torch for each."""

import os
import re
import subprocess
from dataclasses import replace

import pytest
import torch

import fxguard
from fxguard.cli import editing, notation, revising, supervisor
from fxguard.cli.request import Request
from fxguard.report.diff import Revision
from projects import forward, imported, needs_columns, run, write

pytestmark = pytest.mark.usefixtures("project")


def request(model="net.py:Net", shape="4", **options):
    return Request(model, False, notation.inputs([shape], None), options={"batch": 4, "device": "cpu", **options})


def fix(asked=None):
    report, edits = editing.fix(asked or request(), lambda *_, **__: None)
    revising.write(edits.revisions)
    return report, edits


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("self.fc(x).squeeze()", "self.fc(x).squeeze(-1)"),
        ("torch.squeeze(x[:, None])", "torch.squeeze(x[:, None], 1)"),
        ("x[..., None, None].squeeze()", "x[..., None, None].squeeze((2, 3))"),
        ("x.exp().squeeze()", "x.exp().squeeze(-1)"),
        ("torch.squeeze(x + 1, 0) * 2", "(x + 1) * 2"),
        ("torch.squeeze(x.exp()\n.sin(), 0)", "(x.exp()\n.sin())"),
        ("torch.squeeze(  # keep\nx, 0)", "(x  # keep\n        )"),
        ("(F := x[:, :1]) is not None and F.squeeze()", "(F := x[:, :1]) is not None and F.squeeze(-1)"),
        ("torch.cross(x[:, :3], x[:, 1:])", "torch.cross(x[:, :3], x[:, 1:], dim=-1)"),
        ("x[(x[:, 0] > 0.5).nonzero().squeeze()].sum(1).sum()", "x[(x[:, 0] > 0.5).nonzero().squeeze(1)].sum(1).sum()"),
        ("(k := x[x[:, 0] > 0.5]).view(len(k), -1).sum()", "(k := x[x[:, 0] > 0.5]).flatten(1).sum()"),
        ("(k := x[x[:, 0] > 0.5]).view(len(k), -1, 2).sum()", "(k := x[x[:, 0] > 0.5]).unflatten(1, (-1, 2)).sum()"),
        pytest.param(
            "self.fc(x).squeeze() + x[:, None].squeeze()[:, 0]",
            "self.fc(x).squeeze(-1) + x[:, None].squeeze(1)[:, 0]",
            marks=needs_columns,
        ),
    ],
)
def test_the_edit_is_what_a_person_would_write(old, new):
    wanted = forward(f"return {new}  # why").read_text()
    path = forward(f"return {old}  # why")
    report, edits = fix()
    assert path.read_text() == wanted and report.ok and not report.findings and not edits.declined


@pytest.mark.parametrize(
    ("lines", "new"),
    [
        (["return self.fc(x).mean()"], ["return self.fc(x).mean().reshape(1)"]),
        (["return {'y': x, 'loss': -self.fc(x).sum()}"], ["return {'y': x, 'loss': (-self.fc(x).sum()).reshape(1)}"]),
        (
            ["loss = self.fc(x).sum() if self.training else 0", "return x, loss"],
            ["return x, torch.as_tensor(loss, dtype=torch.float32, device=x.device).reshape(1)"],
        ),
    ],
)
def test_a_scalar_output_becomes_1d(lines, new):
    path = forward(*lines)
    assert fix(request(replicas=2))[0].ok and path.read_text().endswith(f"{new[0]}\n")


def test_squeezes_in_a_row_are_all_edited():
    path = forward("y = x[None].squeeze()", "y = y[..., None].squeeze()", "return self.fc(y).squeeze()")
    report, edits = fix()
    assert report.ok and not report.findings and len(edits.made) == 3
    assert re.findall(r"squeeze\((.*)\)", path.read_text()) == ["0", "-1", "-1"]


def test_a_number_in_a_branch_that_was_not_run_becomes_a_tensor_too():
    path = forward("if hasattr(self, 'off'):", "    return 0", "return self.fc(x).mean()")
    fix(request(replicas=2))
    model = imported(path).Net()
    model.off = True
    assert model(torch.ones(2, 4)).tolist() == [0.0]


def test_only_the_returns_that_give_the_scalar_are_edited():
    lines = ["y = self.fc(x)", "if not self.training:", "    return y", "if hasattr(self, 'off'):", "    return x"]
    wanted = forward(*lines, "return y.mean().reshape(1)").read_text()
    path = forward(*lines, "return y.mean()")
    fix(request(replicas=2, mode="train"))
    assert path.read_text() == wanted


@pytest.mark.parametrize(
    "lines",
    [
        ["return x if hasattr(self, 'off') else self.fc(x).mean()"],
        ["loss = None", "if not hasattr(self, 'off'):", "    loss = self.fc(x).mean()", "return x, loss"],
    ],
)
def test_a_result_that_may_be_no_scalar_is_declined(lines):
    forward(*lines)
    _, edits = fix(request(replicas=2))
    assert not edits.revisions and "in a branch that was not run" in edits.declined[0]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.replace("    ", "\t").rstrip().encode("utf-8-sig"),
        lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    ],
    ids=["CRLF", "tabs, a BOM and no last line end", "latin-1"],
)
def test_every_other_byte_stays(saved):
    path = forward("é = 'é'; return (self.fc(x)  # café", "    .squeeze( ) )")
    text = path.read_text("utf-8")
    path.write_bytes(saved(text))
    path.chmod(0o751)
    fix()
    assert (
        path.read_bytes() == saved(text.replace("squeeze( )", "squeeze(-1 )")) and path.stat().st_mode & 0o777 == 0o751
    )
    assert not fix()[1].revisions


TWO_INSTANCES = """
    class Drop(nn.Module):
        def forward(self, x):
            return x.squeeze()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Drop(), Drop()

        def forward(self, x):
            return self.first({}), self.second({})
"""


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("x[:, None]", "x[..., None]", "need different edits: squeeze(1) and squeeze(-1)"),
        ("x[:, None]", "torch.ones(1, 2, 2)", "need different edits"),
        ("x[:, :1]", "x.T", "one must keep an axis that another drops"),
    ],
)
def test_instances_that_need_different_edits_are_declined(first, second, words):
    write("net.py", TWO_INSTANCES.format(first, second))
    report, edits = fix()
    assert not edits.revisions and words in edits.declined[0] and not report.ok


def test_instances_of_other_ranks_share_an_edit_from_the_end():
    path = write("net.py", TWO_INSTANCES.format("x[:, :1]", "x[..., None]"))
    assert fix()[0].ok and "x.squeeze(-1)" in path.read_text()


@pytest.mark.slow
def test_an_edit_that_changes_a_working_result_is_declined_and_the_others_are_made():
    path = forward(
        "a = self.fc(x).squeeze()",
        "b = torch.cross(x[:, :3], x[:, 1:])",
        "return a, b * (1 + ('dim' + '=' in __import__('linecache').getline(__file__, 13)))",
    )
    report, edits = fix()
    assert "squeeze(-1)" in path.read_text() and "dim=-1" not in path.read_text()
    assert "its outputs differ" in edits.declined[0] and list(report.failing) == [3]


def test_an_edit_that_breaks_another_listed_model_is_declined():
    text = TWO_INSTANCES.format("x[:, :1]", "x[:, :1]") + "\n    def other():\n        return Drop()\n"
    write("net.py", text)
    _, edits = fix(replace(request(), others=(request("net.py:other", "1x4"),)))
    assert not edits.revisions and "net.py:other shares the file" in edits.declined[0]


def test_a_listed_model_on_the_meta_device_is_mentioned_if_it_shares_the_file():
    forward("return self.fc(x).squeeze()")
    forward("return x", name="apart.py")
    others = tuple(replace(request(model), meta=True) for model in ("net.py:Net", "apart.py:Net"))
    _, edits = fix(replace(request(), others=others))
    assert edits.made and edits.declined == ("The edits were not tried on net.py:Net: it is listed with meta = true",)


def test_a_loss_outside_the_model_is_fixed():
    path = write("net.py", "def loss(y, target):\n    return (y.squeeze().softmax(0)[0] + target).sum()")
    path.write_text(
        path.read_text() + "\ndef build():\n    return nn.Linear(4, 1), (torch.ones(2, 4), torch.ones(2))\n"
    )
    assert fix(Request("net.py:build", False, loss="net.py:loss", options={"batch": 3}))[1].made
    assert "y.squeeze(-1)" in path.read_text()


@pytest.mark.parametrize("folder", ["site-packages", "target"])
def test_an_installed_library_is_never_edited(folder):
    forward("return self.fc(x).squeeze()", name=f"{folder}/library.py")
    write("target/library-1.dist-info/RECORD", "library.py,sha256=0,1\n")
    _, edits = fix(request(f"{folder}/library.py:Net"))
    assert not edits.revisions and "installed library" in edits.declined[0]


def test_an_accepted_finding_is_left():
    forward("return self.fc(x).squeeze()  # fxguard: ignore[FXG201]")
    report, edits = fix()
    assert report.ok and not edits.revisions and not report.diff()


def test_nothing_is_written_if_a_file_changed_meanwhile(project):
    for name in "ab":
        (project / name).write_bytes(b"now")
    with pytest.raises(fxguard.UsageError, match="b changed while"):
        revising.write({"a": Revision(b"now", b"new"), "b": Revision(b"before", b"new")})
    assert {path.name: path.read_bytes() for path in project.iterdir()} == {"a": b"now", "b": b"now"}


def test_a_reports_diff_is_refused_once_the_line_has_changed():
    report = fxguard.check(imported(forward("return self.fc(x).squeeze()")).Net(), torch.ones(2, 4), batch=2)
    forward("return self.fc(x * 2).squeeze()")
    with pytest.raises(fxguard.UsageError, match="net.py:12 has changed"):
        report.diff()


@pytest.mark.slow
def test_the_command_prints_the_reports_diff_and_then_writes_it():
    path = forward("return self.fc(x).squeeze()", name="nets/net.py")
    old = path.read_bytes().replace(b"\n", b"\r\n").rstrip()
    path.write_bytes(old)
    os.symlink("nets/net.py", "link.py")
    write("pyproject.toml", '[[tool.fxguard.models]]\nmodel = "link.py:Net"\ninput = "4"\nbatch = 3')
    status, patch, err = run("fix link.py:Net --diff")
    assert status == 1 and path.read_bytes() == old and "Would fix 1 finding" in err
    assert patch == fxguard.check(imported(path).Net(), torch.ones(2, 4), batch=3).diff()
    status, out, _ = run("fix link.py:Net")
    assert status == 0 and "Fixed 1 finding" in out and os.path.islink("link.py")
    assert path.read_bytes() == old.replace(b"squeeze()", b"squeeze(-1)")
    subprocess.run(["git", "apply", "--reverse"], input=patch.encode(), check=True)
    assert path.read_bytes() == old


def test_a_listed_model_that_hangs_while_it_is_built_is_named():
    forward("return self.fc(x).squeeze()")
    forward("return x", name="apart.py")
    asked = replace(request(), others=(request("apart.py:Net"),), timeout=2)
    watch, hangs = supervisor._Watch(asked, limits_building=False), []

    def send(kind, **fields):
        """What the supervisor would say, were this the worker's last message."""
        watch.see({"kind": kind, **fields})
        if watch.patience():
            with pytest.raises(fxguard.UsageError) as raised:
                watch.hung()
            hangs.append(str(raised.value))

    editing.fix(asked, send)
    assert "apart.py:Net hangs before its first run (no result after 10 s); --timeout gives it longer" in hangs
