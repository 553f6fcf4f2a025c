"""A user's project in a temporary folder, and the command line run in it."""

import importlib.util
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="code objects have no columns")
HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n\n\n"


def write(name, text, header=HEADER):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text((header if name.endswith(".py") else "") + textwrap.dedent(text).lstrip("\n"), "utf-8")
    return path


def forward(*lines, name="net.py"):
    """A model called Net with this forward, and a layer `fc` from four features to one."""
    head = "class Net(nn.Module):\n    def __init__(self):\n        super().__init__()\n"
    head += "        self.fc = nn.Linear(4, 1)\n\n    def forward(self, x):\n"
    return write(name, head + "".join(f"        {line}\n" for line in lines))


def imported(path):
    spec = importlib.util.spec_from_file_location(Path(path).stem, Path(path).resolve())
    module = importlib.util.module_from_spec(spec)
    exec(compile(Path(path).read_bytes(), spec.origin, "exec"), vars(module))  # with no stale bytecode
    return module


def run(line, cwd=None, **env):
    """The exit status, standard output and standard error."""
    command = [sys.executable, "-m", "fxguard", *line.split()]
    done = subprocess.run(command, capture_output=True, cwd=cwd, env={**os.environ, **env})
    assert b"Traceback" not in done.stderr, done.stderr.decode()
    return done.returncode, done.stdout.decode(env.get("PYTHONIOENCODING", "utf-8")), done.stderr.decode()
