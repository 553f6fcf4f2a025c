"""Show the checked code as many ranks as its job has, in a process that has fewer or no process group at all."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import confine
from ..core import private, tree
from .machine import Unanswerable


@dataclass
class _Sizes:
    real: int
    shown: int


_enlarged: list[_Sizes] = []  # for each check that is under way


@contextlib.contextmanager
def of_size(ranks: int) -> Iterator[None]:
    """Call it inside `isolated`. Other threads go on seeing what is real. It may raise Unavailable."""
    real = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if ranks <= real or not dist.is_available():
        yield
        return
    private.ENLARGING_THE_WORLD.require()
    _enlarged.append(_Sizes(real, ranks))
    try:
        with private.enlarged_world(ranks, shown_size):
            yield
    finally:
        _enlarged.pop()


def shown_size() -> int:
    """Return the number of ranks that this thread is shown in place of the real one, or 0."""
    room = confine.current()
    return _enlarged[-1].shown if _enlarged and room is not None and not room.holds_a_script else 0


@contextlib.contextmanager
def smaller(ranks: int) -> Iterator[None]:
    """Show fewer ranks for a while, inside `of_size`."""
    sizes = _enlarged[-1]
    before, sizes.shown = sizes.shown, ranks
    try:
        yield
    finally:
        sizes.shown = before


def require_current_size(name: str, args: tuple[Any, ...]) -> None:
    """Raise Unanswerable if this gathering is for the real number of ranks, which the model must have stored."""
    if not _enlarged or _enlarged[-1].shown == _enlarged[-1].real or "gather" not in name:
        return
    gathered, own = (sum(map(torch.Tensor.numel, tree.tensors(args[place : place + 1]))) for place in (0, 1))
    if own and gathered == _enlarged[-1].real * own:
        raise Unanswerable(
            "the step gathers from fewer ranks than the job has, since the model has kept the world size from when it "
            "was built: ask for it in the step, or use fxguard dry-run"
        )
