"""From `[tool.fxguard]` and the flags to each model's request."""

import os
from pathlib import Path

import click
import pytest

from fxguard import UsageError
from fxguard.cli.main import check
from fxguard.cli.targets import Command
from projects import write

pytestmark = pytest.mark.usefixtures("project")
ONE = '[[tool.fxguard.models]]\nmodel = "nets.py:build"\n'


def targets(line=""):
    with check.make_context("check", line.split()) as context:
        values = dict(context.params)
        names = values.pop("models")
        return Command(values).targets(names, repair=False)


def only(text, line=""):
    write("pyproject.toml", text)
    (target,) = targets(line)
    return target.request


def test_a_flag_beats_the_entry_which_beats_the_defaults():
    text = f'[tool.fxguard]\nbatch = 8\nmode = "eval"\ntarget = "cpu"\n{ONE}batch = 16\nmode = "train"'
    options = only(text, "--batch 32").options
    assert (options["batch"], options["mode"], options["target"]) == (32, "train", "cpu")


@pytest.mark.parametrize(
    ("flags", "keys"),
    [
        ("-i 3x8x8", ['input = ["3x8x8"]', 'input = "3x8x8"', "input = [3, 8, 8]", "input = [[3, 8, 8]]"]),
        ("-b 117,", ["batch = [117]", 'batch = " 117, "']),
        ("-b 1-4,65", ['batch = ["1-4", 65]']),
        ("-b 4 --dataset-size 9 --drop-last", ['batch = 4\ndataset_size = "9"\ndrop-last = true']),
        (
            "-a n=2 -a kind=a -a deep=true",
            ['arg = { n = 2, kind = "a", deep = true }', 'arg = ["n=2", "kind=a", "deep=True"]'],
        ),
        (
            "--set batch-norm.gradient=stop",
            ['set.batch-norm.gradient = "stop"', 'set = { "batch-norm.gradient" = "stop" }'],
        ),
        ("--axis side=8-64", ['axis = { side = "8-64" }', 'axis = "side=8-64"']),
        ("--weights runs/a.pt --time-limit 5", ["weights = 'runs\\a.pt'\ntime-limit = 5"]),
    ],
)
def test_a_key_means_what_its_flag_does(flags, keys):
    def essence(request):
        return {**vars(request), "inputs": list(map(str, request.inputs))}

    write("runs/a.pt", "")
    wanted = essence(only(ONE, flags))
    assert [essence(only(ONE + text)) for text in keys] == [wanted] * len(keys)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.fxguard]\nbatchs = 8", "unknown key 'batchs': the nearest is 'batch'"),
        (f"{ONE}inputs = '8'", "model 1: unknown key 'inputs': the nearest is 'input'"),
        ('[[tool.fxguard.model]]\nmodel = "a:b"', "the nearest is 'models'"),
        ('[tool.fxguard.models]\nmodel = "a:b"', "two brackets"),
        ("[[tool.fxguard.models]]\nbatch = 8", "needs a key such as model"),
        (f"{ONE}output = 'a.json'", "move it up"),
        (f"{ONE}mode = 'test'", "mode: 'test' is not one of"),
        (f"{ONE}replicas = 1.5", "replicas: '1.5' is not a valid integer"),
        (f"{ONE}drop-last = 'false'", "true or false"),
        (f"{ONE}batch = '65,536'", "listed at pyproject.toml:2: '65,536' is ambiguous"),
        (f"{ONE}accept = [{{ cod = 'FXG101' }}]", "the nearest is 'code'"),
        ("[tool.fxguard]\nbatch = 1-8", r"not valid TOML.*line 2"),
        ("[tool.fxguard]\nbatch =\xa08", r"batch =\\xa08"),
        ("[tool.other]", "name a model"),
    ],
)
def test_a_bad_file_names_its_cause(text, words):
    with pytest.raises(UsageError, match=words):
        only(text)


def test_a_file_from_windows_reads_the_same():
    wanted = only(ONE)
    Path("pyproject.toml").write_bytes(ONE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert targets()[0].request == wanted
    Path("pyproject.toml").write_bytes(ONE.encode("utf-16"))
    with pytest.raises(UsageError, match="not in UTF-8"):
        targets()


def test_paths_start_where_they_were_written(project):
    write("nets.py", "")
    write("pyproject.toml", f"[tool.fxguard]\nloss = 'job.py:loss'\n{ONE}batch = 5")
    write("sub/pyproject.toml", "[project]\ndependencies = ['fxguard']")
    write("sub/a.pt", "")
    os.chdir("sub")
    listed, other = (target.request for target in targets("../nets.py:build mine.py:build --weights a.pt"))
    assert (listed.folder, listed.loss, listed.weights) == (str(project), "job.py:loss", str(project / "sub" / "a.pt"))
    assert (other.folder, other.loss, other.weights) == (str(project / "sub"), f"{project}/job.py:loss", "a.pt")
    assert listed.options["batch"] == 5 and "batch" not in other.options


def test_a_typed_input_takes_the_place_of_a_listed_loader():
    assert only(f"{ONE}loader = 'data.py:loader'", "-i 8").loader is None


def test_the_configuration_can_be_named_or_left_out():
    write("pyproject.toml", "[tool.fxguard]\nbatch = 5")
    write("ci/other.toml", "[tool.fxguard]\nbatch = 6")
    batches = [
        targets(f"a:b {flag}")[0].request.options.get("batch") for flag in ("", "--config ci/other.toml", "--no-config")
    ]
    assert batches == [5, 6, None]
    with pytest.raises(click.BadParameter):
        targets("a:b --config missing.toml")


def test_models_on_one_line_are_told_apart():
    write("pyproject.toml", '[tool.fxguard]\nmodels = ["a:first", "a:second"]')
    with check.make_context("check", []) as context:
        command = Command(dict(context.params))
        assert [other.name for other in command.beside(command.targets(["a:first"], False)[0])] == ["a:second"]
