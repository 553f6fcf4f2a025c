"""Turn the words after `fxguard dry-run` into a command that can be started."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import UsageError
from .ranks import nodes

_SHELLS = {".sh": "bash", ".bash": "bash", ".sbatch": "bash", ".slurm": "bash"}


def resolve(words: Sequence[str]) -> list[str]:
    """Return the program and its arguments.

    A script and `-m` run in the Python that fxguard is in. Any other command is found as a shell would find it.
    """
    if not words:
        raise UsageError("name the script and its arguments, as in: fxguard dry-run train.py --epochs 90")
    first, path = words[0], Path(words[0])
    if first == "-m":
        if len(words) < 2:
            raise UsageError("-m needs a module, as in: fxguard dry-run -m project.train")
        return [sys.executable, *words]
    if first in nodes.REMOTE or (path.name in nodes.REMOTE and path.is_absolute()):
        raise UsageError(f"{path.name} would start work on other machines. {nodes.ADVICE}")
    if path.suffix == ".ipynb":
        raise UsageError(f"{first} is a notebook: make a script of it with `jupyter nbconvert --to script`")
    if path.suffix == ".py" and not path.is_file():
        raise UsageError(f"there is no script {first!r}")
    if path.suffix == ".py" or (path / "__main__.py").is_file():
        return [sys.executable, *words]
    if path.is_file() and path.suffix in _SHELLS and not os.access(path, os.X_OK):
        return [_SHELLS[path.suffix], *words]
    beside_python = os.path.dirname(sys.executable)  # for an environment that is not activated
    program = shutil.which(first) or shutil.which(first, path=beside_python) or shutil.which(f"./{first}")
    if program is None and path.is_file():
        return [sys.executable, *words]
    if program is None:
        hint = f": set it in front of fxguard, as in {first} fxguard dry-run ..." if "=" in first else ""
        raise UsageError(f"there is no script or command {first!r}{hint}")
    return [program, *words[1:]]
