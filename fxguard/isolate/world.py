"""Show the checked code as many ranks as its job has, in a process that has fewer or no process group at all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import confine
from ..core import private, tree
from .machine import Unanswerable

_real_sizes: list[int] = []  # of the default group, while it is shown as larger


@contextlib.contextmanager
def of_size(ranks: int) -> Iterator[None]:
    """Call it inside `isolated`. Other threads go on seeing what is real. It may raise Unavailable."""
    real = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if ranks <= real or not dist.is_available():
        yield
        return
    private.ENLARGING_THE_WORLD.require()
    _real_sizes.append(real)
    try:
        with private.enlarged_world(ranks, _is_in_a_check):
            yield
    finally:
        _real_sizes.pop()


def _is_in_a_check() -> bool:
    room = confine.current()
    return room is not None and not room.holds_a_script


def require_current_size(name: str, args: tuple[Any, ...]) -> None:
    """Raise Unanswerable if this gathering is for the real number of ranks, which the model must have stored."""
    if not _real_sizes or "gather" not in name:
        return
    gathered, own = (sum(map(torch.Tensor.numel, tree.tensors(args[place : place + 1]))) for place in (0, 1))
    if own and gathered == _real_sizes[-1] * own:
        raise Unanswerable(
            "the step gathers from fewer ranks than the job has, since the model has kept the world size from when it "
            "was built: ask for it in the step, or use fxguard dry-run"
        )
