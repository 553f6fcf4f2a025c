"""Stand in for a cluster: start the command once for each of its nodes or tasks, and let it reach no real one."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from pathlib import Path

#: Programs that start work on other machines, where nothing would be confined.
REMOTE = ("srun", "sbatch", "salloc", "qsub", "bsub", "jsrun", "aprun", "ssh", "pdsh", "kubectl")
ADVICE = "Give fxguard the command that runs on each node, as in: fxguard dry-run torchrun --nnodes 2 train.py"
_FOLDER, _ASKED_FOR = "programs", "asked"
_USUAL_PORT = "29500"  # with none, each copy of a Lightning script would pick its own
_OF_A_TASK = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
_WITHIN_A_NODE = ("LOCAL_RANK", "SLURM_LOCALID", "OMPI_COMM_WORLD_LOCAL_RANK")
_OF_A_NODE = ("GROUP_RANK", "SLURM_NODEID")
_TASKS_OF_A_NODE = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")


def variables_of_copies(joined: int, size: int, environment: Mapping[str, str]) -> tuple[dict[str, str], ...]:
    """Return the variables of each copy of a command that starts only `joined` of its `size` ranks."""
    copies, on_a_node = size // joined, 1
    if joined == 1 and any(name in environment for name in _OF_A_TASK):
        counts = (environment.get(name, "") for name in _TASKS_OF_A_NODE)
        on_a_node = next((int(count) for count in counts if count.isdigit()), copies)
    found = []
    for copy in range(copies):
        node, place = divmod(copy, on_a_node)
        values = {**dict.fromkeys(_OF_A_TASK, copy), **dict.fromkeys(_OF_A_NODE, node)}
        values.update(dict.fromkeys(_WITHIN_A_NODE, place))
        own = {name: str(value) for name, value in values.items() if name in environment}
        found.append({**own, "NODE_RANK": str(node), "MASTER_PORT": environment.get("MASTER_PORT", _USUAL_PORT)})
    return tuple(found)


def shadow_remote_programs(scratch: Path) -> Path:
    """Return a folder for the front of PATH. Each program in it notes its own name, and fails."""
    folder = scratch / _FOLDER
    folder.mkdir()
    for name in REMOTE:
        (folder / name).write_text(f"#!/bin/sh\necho {name} > {shlex.quote(str(folder / _ASKED_FOR))}\nexit 1\n")
        (folder / name).chmod(0o700)
    return folder


def remote_program_asked_for(scratch: Path) -> str:
    file = scratch / _FOLDER / _ASKED_FOR
    return file.read_text().strip() if file.exists() else ""
