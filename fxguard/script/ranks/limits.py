"""How many ranks a dry run starts, and whether this machine has the memory for them."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

import psutil

from ...core.policy import GIB, MIB

MOST_RANKS = 64
_BYTES_OF_A_RANK = 400 * MIB  # torch and a small model, without the pages that all processes share
_RESERVE = 400 * MIB  # a machine with less free memory than this is about to stall, or to kill a process


class _Names(NamedTuple):
    """Those of one version of Linux's control groups."""

    mount: str
    limit: str
    use: str
    caches: tuple[str, ...]  # the parts of the use that the kernel can drop


_BY_CONTROLLER = {
    "": _Names("/sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": _Names(
        "/sys/fs/cgroup/memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
}
_FEWER = "Try fewer ranks with the same batch for each, or a machine with more memory"


def obstacle(ranks: int, started: int = 0) -> str:
    """Return why a job of so many ranks is not run here, or nothing. `started` of them are running already."""
    if ranks > MOST_RANKS:
        advice = "Try fewer nodes with the same batch for each rank, and mind that the last batch then has another size"
        return f"the job has {ranks:,} ranks, and a dry run starts at most {MOST_RANKS}. {advice}"
    needed, free = (ranks - started) * _BYTES_OF_A_RANK, free_memory()
    if needed > free - _RESERVE:
        return f"{ranks} ranks need at least {needed / GIB:.1f} GiB of memory, and {free / GIB:.1f} are free. {_FEWER}"
    return ""


def shortage() -> str:
    """Return why running ranks must be ended, or nothing."""
    return f"the ranks have used up this machine's memory. {_FEWER}" if free_memory() < _RESERVE else ""


def free_memory() -> int:
    """Return the free bytes of the machine, or of the container or the scheduler's job if it has fewer."""
    free = psutil.virtual_memory().available
    groups = Path("/proc/self/cgroup")
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controller, path = line.split(":", 2)
        if names := _BY_CONTROLLER.get(controller):
            for group in (Path(path), *Path(path).parents):
                with contextlib.suppress(OSError, ValueError):  # it has no limit
                    free = min(free, _free_in(Path(f"{names.mount}{group}"), names))
    return free


def _free_in(group: Path, names: _Names) -> int:
    statistics = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached = sum(int(statistics.get(name, 0)) for name in names.caches)
    return int((group / names.limit).read_text()) - int((group / names.use).read_text()) + cached
