"""The examples in the README and the manual run as written."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import fxguard
import fxguard.diagnose.job
from fxguard.cli.main import main
from fxguard.diagnose import registry

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "fxguard" in runpy.run_path("example.py")


COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines() if " zoo:" in line]


@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_on_zoo_models_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = shlex.split(line, comments=True)[1:]
    result = CliRunner().invoke(main, words)
    assert result.exit_code == (words[0] == "check") and "FXG" in result.stdout


def test_the_rule_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "make_rules.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "rules.md").read_text("utf-8"), "run `make docs`"


def test_every_option_and_flag_is_documented():
    api, cli = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "cli.md"))
    assert [name for name in (*fxguard.diagnose.job.Options.__annotations__, *fxguard.__all__) if name not in api] == []
    assert [
        p.opts[-1]
        for c in main.commands.values()
        for p in c.params
        if p.opts[-1].startswith("--") and p.opts[-1] not in cli
    ] == []


def test_a_rule_arrives_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(blocks(ROOT / "docs" / "writing-a-rule.md", "python")[0], "utf-8")
    info = tmp_path / "my_rules-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fxguard.rules]\nshort-sum = my_rules:ShortTopKSum\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.lookup("ACME1", registry.installed()).name == "short-top-k"
