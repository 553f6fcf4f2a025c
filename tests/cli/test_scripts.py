"""Scripts that `[tool.fxguard]` lists go through the gate beside its models."""

import json
from pathlib import Path

import pytest

import projects
from fxguard import DryRunReport
from support import needs_landlock

pytestmark = [needs_landlock, pytest.mark.usefixtures("project")]

CONFIG = """
    [tool.fxguard]
    models = [{ model = "net.py:Net", input = "4", batch = "2" }]
    scripts = ["train.py --rows 9", { command = ["gone.py", 1] }, { command = "slow.py", time-limit = 0.5 }]
"""


@pytest.mark.slow
def test_one_gate_covers_models_and_scripts():
    projects.forward("return self.fc(x)")
    projects.write("train.py", "import sys\nnn.Linear(1, 1)(torch.ones(int(sys.argv[2]), 1)).view(2, -1)\n")
    projects.write("slow.py", "while True: pass\n", header="")
    projects.write("pyproject.toml", CONFIG)
    Path("docs").mkdir()
    status, out, _ = projects.run("check -o a.json -o a.md -o a.html -o a.sarif", cwd="docs")
    assert status == 2 and "1 model and 3 scripts: 1 passes, 1 fails, 1 undecided, 1 not checked." in out
    scripts = json.loads(Path("docs/a.json").read_text())["scripts"]
    assert [(each["command"], each["outcome"]) for each in scripts] == [
        ("train.py --rows 9", "fails"), ("gone.py 1", "not checked"), ("slow.py", "undecided"),
    ]  # fmt: skip
    assert DryRunReport.from_json(json.dumps(scripts[0]["report"])).errors
    for page in ("a.md", "a.html", "a.sarif"):
        text = Path("docs", page).read_text()
        assert "is invalid for input of size 9" in text and "time ran out" in text


def test_a_listed_command_takes_its_flags_from_its_entry():
    projects.write("slow.py", "while True: pass\n", header="")
    projects.write("pyproject.toml", CONFIG)
    status, out, _ = projects.run("dry-run slow.py")
    assert status == 3 and "time ran out" in out


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ('{ comand = "train.py" }', "script 1: unknown key 'comand'"),
        ('"train.py \'open"', "cannot read the command"),
        ("{ gpus = 2 }", "it needs a key such as command"),
    ],
)
def test_a_bad_entry_is_named(entry, words):
    projects.write("pyproject.toml", f"[tool.fxguard]\nscripts = [{entry}]\n")
    status, _, err = projects.run("check")
    assert status == 2 and words in err, err
