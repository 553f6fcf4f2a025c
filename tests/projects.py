"""A user's project in a temporary folder, and the command line run in it."""

import importlib.util
import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import forked_cli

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


def run(line, cwd=None, is_fresh=False, **env):
    """Return the exit status, standard output and standard error. A fresh interpreter takes seconds longer."""
    words = shlex.split(line, comments=True)
    if is_fresh or env or not forked_cli.IS_POSSIBLE:
        command = [sys.executable, "-m", "fxguard", *words]
        done = subprocess.run(command, capture_output=True, cwd=cwd, env={**os.environ, **env})
        status, output, errors = done.returncode, done.stdout, done.stderr
    else:
        status, output, errors = forked_cli.run(words, cwd or ".")
    assert b"Traceback" not in errors, errors.decode()
    return status, output.decode(env.get("PYTHONIOENCODING", "utf-8")), errors.decode()
