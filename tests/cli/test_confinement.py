"""The command line leaves a project's files alone, also while it imports the model's."""

import pytest

import projects
from support import contents_of, needs_landlock

NET = """
import logging, os, shutil, sqlite3, subprocess
from os import mkdir
from pathlib import Path

shutil.rmtree("runs")
mkdir("runs")
logging.basicConfig(filename="runs/log", level=logging.INFO)
torch.save(nn.Linear(4, 2).state_dict(), "best.pt")
sqlite3.connect("runs.db").execute("create table t (x)")
ROWS = open("runs/rows", "w")

class Net(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)
        self.load_state_dict(torch.load("best.pt"))

    def forward(self, x):
        assert sorted(os.listdir("runs")) == ["log", "rows"]
        print(len(x), file=ROWS)
        return super().forward(x)
"""


@pytest.fixture
def used(project):
    projects.write("runs/old", "last week")
    projects.write("best.pt", "last week")
    (project / "temporary").mkdir()
    return project


@pytest.mark.slow
def test_what_a_file_writes_as_it_is_imported_is_there_for_its_model_alone(used):
    projects.write("net.py", NET)
    before = contents_of(used)
    status, output, errors = projects.run("report net.py:Net -i 4 --batch 3 --save out.pt", TMPDIR=f"{used}/temporary")
    after = contents_of(used)
    assert status == 0 and after.pop("out.pt"), output + errors
    assert {name: content for name, content in after.items() if "torchinductor" not in name} == before


@pytest.mark.slow
@needs_landlock
def test_the_kernel_refuses_the_writes_of_child_processes_and_compiled_code(used):
    writes = """
        import ctypes, os, subprocess
        os.system("echo new > best.pt; rm -r runs")
        assert subprocess.check_output("echo $(mktemp)", shell=True).strip()

        class Net(nn.Identity):
            def forward(self, x):
                ctypes.CDLL(None).unlink(b"best.pt")
                return x
    """
    projects.write("net.py", writes)
    projects.write("mapped.py", "torch.from_file('best.pt', shared=True, size=1)")
    before = contents_of(used)
    assert projects.run("check net.py:Net -i 4 --batch 2")[0] == 0
    status, _, errors = projects.run("check mapped.py:Net -i 4")
    assert status == 2 and "mapped.py:6 fails where fxguard lets no compiled code" in " ".join(errors.split())
    assert contents_of(used) == before


@pytest.mark.slow
def test_a_library_that_one_model_has_patched_is_whole_for_the_next(project):
    patch = "import statistics\nstatistics.mean = lambda values: 0\n"
    projects.write("first.py", f"{patch}Net = nn.Identity()")
    projects.write("second.py", "import statistics\nNet = nn.BatchNorm1d(2) if statistics.mean([1]) else nn.Identity()")
    assert projects.run("check first.py:Net second.py:Net -i 2 --batch 3")[0] == 1
