"""The examples in the README and the manual run as written."""

import dataclasses
import doctest
import inspect
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest

import fxguard
from fxguard import models_zoo
from fxguard.cli.main import main
from fxguard.diagnose import registry
from fxguard.engine.options import Options
from fxguard.errors import describe
from projects import needs_columns, run
from support import needs_landlock
from two_ranks import run_two_ranks

ROOT = Path(__file__).parents[2]
README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
RECIPES, TUTORIAL, BATCHING = (ROOT / "docs" / name for name in ("recipes.md", "tutorial.md", "batching.md"))
SCRIPTS = [page for page in PAGES if page not in (README, RECIPES, TUTORIAL, BATCHING)]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in SCRIPTS if blocks(page, "python")], ids=lambda page: page.name)
@pytest.mark.default_policy
def test_the_python_examples_run_and_print_what_is_shown(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    assert "fxguard" in runpy.run_path("example.py")
    if (shown := blocks(page, "text")) and sys.version_info >= (3, 11):  # 3.10 underlines no call
        assert_shows("".join(shown), capsys.readouterr().out)


def assert_shows(shown, printed):
    """`...` stands for any text."""
    assert doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS), printed


def output_of(command, capsys):
    program, *words = shlex.split(command)
    if program == "fxguard":
        return run(shlex.join(words))[1]
    try:
        runpy.run_path(*words)
    except ValueError as error:
        return f"Traceback\n{describe(error)}\n"
    finally:
        sys.modules.pop("net", None)
    return capsys.readouterr().out


@pytest.mark.slow
@needs_columns
def test_the_tutorial_shows_what_happens(project, monkeypatch, capsys):
    monkeypatch.syspath_prepend(project)
    net, train, transform = blocks(TUTORIAL, "python")
    Path("net.py").write_text(net)
    Path("train.py").write_text(train)
    Path("patched.py").write_text(train.replace("optimizer = ", f"import fxguard\n{transform}optimizer = "))
    assert output_of("python patched.py", capsys) == "finished the epoch\n"

    def follow(session):
        for step in session.split("$ ")[1:]:
            command, _, shown = step.partition("\n")
            assert_shows(shown, output_of(command, capsys))

    *before_the_edit, after_the_edit = blocks(TUTORIAL, "console")
    follow("".join(before_the_edit))
    Path("net.py").write_text(
        "import fxguard.nn\n" + Path("net.py").read_text().replace("nn.Batch", "fxguard.nn.Batch")
    )
    follow(after_the_edit)


@pytest.mark.slow
@needs_columns
@needs_landlock
@pytest.mark.parametrize("page", [README, BATCHING], ids=lambda page: page.name)
def test_the_dry_run_prints_what_is_shown(page, project, capsys):
    shutil.copytree(ROOT / "examples", "examples")
    Path("train.py").write_text(*blocks(page, "python"))
    command, _, shown = blocks(page, "console")[0].removeprefix("$ ").partition("\n")
    assert_shows(shown, output_of(command, capsys))


def test_the_readmes_lines_of_python_are_those_of_an_example_that_runs():
    example = ROOT / "examples" / "model.py"
    assert blocks(README, "python")[0] in example.read_text("utf-8")
    assert runpy.run_path(str(example))["report"].ok


def anchors(page):
    """The names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_each_link_leads_somewhere():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", prose(page)):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_each_field_of_a_dry_runs_report_has_a_row():
    stored = {field.name for field in dataclasses.fields(fxguard.DryRunReport) if field.compare}
    assert stored - entries(prose("dry-run.md")) == set()


def recipe(title, folder):
    section = RECIPES.read_text("utf-8").partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    code = re.findall(r"^```python\n(.*?)^```", section, re.MULTILINE | re.DOTALL)
    assert code
    (folder / "recipe.py").write_text("\n".join(code), "utf-8")
    return folder / "recipe.py"


@pytest.mark.slow
def test_the_recipe_for_a_plain_loop_runs(tmp_path):
    assert runpy.run_path(str(recipe("A plain loop", tmp_path)))["report"].findings


@pytest.mark.libraries
@pytest.mark.parametrize("title", ["Lightning", "transformers"])
def test_the_recipe_for_a_library_runs(title, tmp_path, monkeypatch):
    pytest.importorskip(title.lower())
    monkeypatch.chdir(tmp_path)
    assert "trainer" in runpy.run_path(str(recipe(title, tmp_path)))


@pytest.mark.slow
def test_the_recipe_for_ddp_runs(tmp_path):
    run_two_ranks(recipe("DistributedDataParallel", tmp_path), lambda rank: [], tmp_path)


COMMANDS = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines() if " zoo:" in line]


@pytest.mark.slow
@pytest.mark.parametrize("line", COMMANDS)
def test_the_commands_on_zoo_models_run(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, output, _ = run(line.removeprefix("fxguard "))
    entry = models_zoo.load(re.search(r"zoo:(\w+)", line)[1])
    assert status == line.startswith("fxguard check") and entry.code in output


def test_the_rule_reference_is_current(capsys):
    runpy.run_path(str(ROOT / "docs" / "make_rules.py"), run_name="__main__")
    assert capsys.readouterr().out == (ROOT / "docs" / "rules.md").read_text("utf-8"), "run `make docs`"


def code_names(text):
    """The name that each piece of code in the text starts with: `batch`, `check(model)`, `--set RULE=VALUE`."""
    return {re.match(r"[\w.-]*", code)[0] for code in re.findall(r"`([^`\n]+)`", text)}


def prose(name):
    """`name` is a page of the manual, or a whole path."""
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
