"""The examples in the README and the manual run as written."""

import inspect
import re
import runpy
import shlex
from pathlib import Path

import pytest
from click.testing import CliRunner

import fxguard
from fxguard.cli.main import main
from fxguard.diagnose import registry
from fxguard.diagnose.options import Options
from two_ranks import run_two_ranks

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RECIPES = ROOT / "docs" / "recipes.md"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python") and p != RECIPES], ids=lambda p: p.name)
def test_the_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "fxguard" in runpy.run_path("example.py")


def recipe(title, folder):
    section = RECIPES.read_text("utf-8").partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    code = re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert code
    (folder / "recipe.py").write_text("\n".join(code), "utf-8")
    return folder / "recipe.py"


def test_the_recipe_for_a_plain_loop_runs(tmp_path):
    assert runpy.run_path(str(recipe("A plain loop", tmp_path)))["report"].findings


@pytest.mark.libraries
@pytest.mark.parametrize("title", ["Lightning", "transformers"])
def test_the_recipe_for_a_library_runs(title, tmp_path, monkeypatch):
    pytest.importorskip(title.lower())
    monkeypatch.chdir(tmp_path)
    assert "trainer" in runpy.run_path(str(recipe(title, tmp_path)))


def test_the_recipe_for_ddp_runs(tmp_path):
    run_two_ranks(recipe("DistributedDataParallel", tmp_path), lambda rank: [], tmp_path)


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


def code_names(text):
    """The name that each piece of code in the text starts with: `batch`, `check(model)`, `--set RULE=VALUE`."""
    return {re.match(r"[\w.-]*", code)[0] for code in re.findall(r"`([^`\n]+)`", text)}


def prose(name):
    return re.sub(r"^```.*?^```", "", (ROOT / "docs" / name).read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def entries(text):
    """The names that have a table row, by standing in its first cell."""
    return code_names("\n".join(re.findall(r"^\|([^|]*)\|", text, re.MULTILINE)))


def test_every_option_has_a_row():
    table = prose("api.md").partition("## Options")[2].partition("\n## ")[0]
    assert set(Options.__annotations__) - entries(table) == set()


def test_every_public_name_is_documented():
    assert set(fxguard.__all__) - {name.partition(".")[0] for name in code_names(prose("api.md"))} == set()


def test_every_command_and_flag_has_a_row():
    flags = {name for command in main.commands.values() for p in command.params for name in p.opts if name[:2] == "--"}
    assert {*main.commands, *flags} - entries(prose("cli.md")) == set()


def test_the_whole_rule_api_has_rows():
    rules, documented = fxguard.rules, entries(prose("writing-a-rule.md"))
    wanted = set(rules.__all__)
    for cls in (rules.Study, rules.Fault, rules.Repair, rules.Rule, rules.Rewrite, rules.Kernel):
        members = {*vars(cls), *inspect.get_annotations(cls)}
        wanted |= {f"{cls.__name__.lower()}.{name}" for name in members if not name.startswith("_")}
    assert wanted - documented == set()


def test_a_rule_arrives_through_an_entry_point(tmp_path, monkeypatch):
    (tmp_path / "my_rules.py").write_text(blocks(ROOT / "docs" / "writing-a-rule.md", "python")[0], "utf-8")
    info = tmp_path / "my_rules-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: my-rules\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[fxguard.rules]\nshort-sum = my_rules:ShortTopKSum\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert registry.lookup("ACME1", registry.installed()).name == "short-top-k"
