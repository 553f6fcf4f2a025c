"""The command itself, with Python's real start-up: how a script is started, and what is said when it cannot be."""

import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import projects
from dry_runs import dry_run
from fxguard.cli.main import main
from fxguard.confine import landlock
from fxguard.errors import UsageError

pytestmark = pytest.mark.slow

#: It imports no torch, which takes seconds, so its dry run is undecided.
SHOWS = """
import os, pickle, sys, sitecustomize, sizes

class Own:
    pass

assert type(pickle.loads(pickle.dumps(Own()))) is Own and sitecustomize.IS_THE_USERS
assert "torch" not in sys.modules and "numpy" not in sys.modules
print("GIVEN", __name__, sys.argv[1:], sizes.BATCH, os.environ["TMPDIR"] == os.getcwd())
"""


def run(line, **variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return projects.run(f"dry-run {line}", PATH=path, **variables)


@pytest.mark.parametrize("start", ["job/train.py", "-m job.train", "python job/train.py", "start.sh"])
def test_a_script_is_started_as_python_would_start_it(project, start):
    for name, text in {
        "job/train.py": SHOWS,
        "sizes.py" if start.startswith("-m") else "job/sizes.py": "BATCH = 8",
        "site/sitecustomize.py": "IS_THE_USERS = True",
        "start.sh": 'python job/train.py "$@"',
    }.items():
        projects.write(name, text, header="")
    status, output, _ = run(f"-v {start} --help -m --output x 'a b'", PYTHONPATH="site", TMPDIR=str(project))
    assert "GIVEN __main__ ['--help', '-m', '--output', 'x', 'a b'] 8 True" in output
    assert status == 3 and "Undecided: the script ended without calling a model." in output


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("", "", "name the script"),
        ("", "trian.py", "there is no script 'trian.py'"),
        ("", "trian", "there is no script or command 'trian'"),
        ("", "-m trian", "No module named trian"),
        ("", "A=1 train.py", "set it in front of fxguard"),
        ("", "--output train.py train.py", "would write over train.py"),
        ("x = 1\nif x\n", "train.py", "train.py:2 has a syntax error"),
        ("import argparse\nargparse.ArgumentParser().parse_args()", "train.py --epocs 3", "arguments: --epocs 3"),
        ("import sys\nsys.exit('usage: train.py DATA')", "train.py", "usage: train.py DATA"),
        ("import sys\ndata = sys.argv[1]", "train.py", "cannot read its arguments at train.py:2"),
    ],
)
def test_a_command_that_cannot_start_gets_one_line(text, line, said):
    projects.write("train.py", text, header="")
    status, output, errors = run(line)
    assert (status, output, errors.count("\n")) == (2, "", 1) and said in errors


@pytest.mark.parametrize(
    ("text", "line", "said"),
    [
        ("input('Go on? ')", "train.py", "waits for input at train.py:1"),
        ("breakpoint()\nx = 1", "train.py", "waits for input"),
        ("def late():\n    pass\nwhile True:\n    pass", "--time-limit 2 train.py", "Never ran: late (train.py:1)"),
        ("", "python -I train.py", "no Python that fxguard could join"),
        ("", "bash -ec 'touch made'", "a program other than Python needs to write"),
    ],
)
def test_what_cannot_be_decided_says_why(text, line, said):
    projects.write("train.py", text, header="")
    status, output, _ = run(line)
    assert status == 3 and said in " ".join(output.split()) and not Path("made").exists()


def test_the_processes_of_a_shell_script_share_their_files_and_one_report():
    projects.write("prepare.py", "import os\nopen('data', 'w').write('81')\nos.remove('stale')", header="")
    projects.write("stale", "")
    projects.write("train.py", """
        import os
        if __name__ == "__main__":
            assert not os.path.exists("stale")
            model = nn.Linear(4, 2)
            for x in torch.randn(int(open("data").read()), 4).split(8):
                print(model(x)[7])
    """)  # fmt: skip
    projects.write("job.sh", "python prepare.py\npython train.py\necho done\n")
    status, output, _ = run("--no-config --select squeeze -o report.json -o report.html job.sh")
    report = json.loads(Path("report.json").read_text())
    assert status == 1 and [each["location"]["line"] for each in report["findings"]] == [11] and "tensor(" in output
    assert Path("stale").exists() and not Path("data").exists() and "Timeline" in Path("report.html").read_text()


def test_a_terminal_gets_a_live_line():
    projects.write("train.py", """
        model, loader = nn.Linear(4, 2), torch.utils.data.DataLoader(torch.randn(80, 4), 8)
        while True:
            for x in loader:
                model(x)
    """)  # fmt: skip
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "fxguard", "dry-run", "train.py"]
    with subprocess.Popen(command, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(theirs)
        shown = b""
        while b"steps/s" not in shown:
            shown += os.read(ours, 4096)
        process.terminate()
    os.close(ours)
    assert b" over loader, batch " in shown and b" of 10, step " in shown


@pytest.mark.parametrize("consent", [["--unconfined"], "unconfined = true", None])
def test_with_no_guard_it_starts_only_if_told_to(monkeypatch, consent):
    monkeypatch.setattr(landlock, "version", lambda: 0)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    projects.write("train.py", "open('made', 'w').close()", header="")
    projects.write("pyproject.toml", f"[tool.fxguard]\noutput = 'gate.json'\n{consent if type(consent) is str else ''}")
    result = CliRunner().invoke(main, ["dry-run", *(consent if type(consent) is list else ()), "train.py"])
    assert (result.exit_code, "Guarded by Python alone" in result.output) == ((3, True) if consent else (2, False))
    assert consent or "--unconfined" in result.output
    assert sorted(os.listdir()) == ["pyproject.toml", "train.py"]


ONE_ROW = """
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    for x in DataLoader(torch.randn(33, 4), 8):
        model(x).sum().backward()
"""


def test_an_accepted_fault_that_has_a_repair_is_passed():
    report = dry_run(ONE_ROW.replace("1d(4))", "1d(4))  # fxguard: ignore[FXG101] known"))
    assert report.ok and [finding.accepted_in_source for finding in report.findings] == [True]


def test_an_accepted_failure_that_ends_the_script_leaves_the_rest_undecided():
    report = dry_run(ONE_ROW.replace("33", "32"), "1 / 0  # fxguard: ignore[FXG001]")
    assert not report.errors and "past the accepted failure" in report.undecided


def test_a_failure_whose_rule_is_ignored_is_still_one():
    assert [error.code for error in dry_run(ONE_ROW, options={"ignore": ["FXG101"]}).errors] == ["FXG001"]


def test_a_script_that_repairs_its_own_model_is_healthy():
    repairs = "    import fxguard\n    model, _ = fxguard.transform(model, torch.randn(4, 4), batch=8)\n    for x"
    report = dry_run(ONE_ROW.replace("    for x", repairs))
    assert report.ok and not report.findings and report.steps == 5


def test_a_syntax_error_in_an_imported_file_is_bad_usage():
    projects.write("nets.py", "def (", header="")
    with pytest.raises(UsageError, match="nets.py:1 has a syntax error"):
        dry_run("import nets")
