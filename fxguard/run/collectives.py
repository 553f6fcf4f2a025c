"""Answer a run's collectives on this rank alone, as if every rank held what this one does.

Ranks read different samples and so make different runs. A real collective would wait for ever.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ..core import private

_METHODS = (
    "broadcast", "allreduce", "allreduce_coalesced", "reduce", "allgather", "all_gather_single", "_allgather_base",
    "allgather_coalesced", "allgather_into_tensor_coalesced", "all_gather_single_coalesced", "gather", "gather_single",
    "scatter", "reduce_scatter", "reduce_scatter_single", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced",
    "all_to_all_single", "alltoall", "alltoall_base", "send", "recv", "barrier", "monitored_barrier",
)  # fmt: skip


@contextlib.contextmanager
def answered_alone() -> Iterator[None]:
    """For this thread's calls. It does nothing unless a process group has been started."""
    is_running = dist.is_available() and dist.is_initialized()
    real = {name: vars(dist.ProcessGroup)[name] for name in _METHODS if is_running and name in vars(dist.ProcessGroup)}
    try:
        for name, method in real.items():
            setattr(dist.ProcessGroup, name, _stand_in(name, method, threading.get_ident()))
        yield
    finally:
        for name, method in real.items():
            setattr(dist.ProcessGroup, name, method)


def _stand_in(name: str, method: Any, thread: int) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return method.__get__(group)(*args, **kwargs)
        if private.faking():
            raise private.fake_limitation(f"it makes a collective call ({name})")
        return getattr(private.lone_group(group.rank(), group.size()), name)(*args, **kwargs)

    return collective
