"""Which of the user's functions ran. `make test-pythons` runs this on each Python, with no torch and no fixtures."""

import json
import subprocess
import sys
from pathlib import Path

STARTS = """
import sys
from fxguard.script.inside.reached import FunctionLog

log = FunctionLog(".")
log.start()
import job
assert log.stop()
"""
JOB = """
import dataclasses, os, threading

def unused():
    def inner():
        pass

@dataclasses.dataclass
class Settings:
    size: int = 1

    @property
    def read(self):
        return [each for each in range(self.size)]

    def unread(self):
        pass

def in_a_thread():
    yield

def in_a_fork():
    os._exit(0)

Settings().read
if not os.fork():
    in_a_fork()
os.wait()
thread = threading.Thread(target=lambda: list(in_a_thread()))
thread.start()
thread.join()
"""


def test_each_function_is_noted_wherever_it_runs(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch" / "__init__.py").touch()  # only its folder is asked for
    root = Path(__file__).parents[2]
    subprocess.run([sys.executable, "-B", "-c", STARTS], cwd=tmp_path, env={"PYTHONPATH": str(root)}, check=True)
    entries = [json.loads(line) for line in (tmp_path / "functions").read_text().splitlines()]
    ran = {line for kind, _, line, _ in entries if kind == "ran"}
    defined = {name: line in ran for kind, _, line, name in entries if kind == "defined"}
    assert [name for name, has_run in defined.items() if not has_run] == ["unused", "unused.inner", "Settings.unread"]
    assert len(defined) == 6
