"""Answer a run's collectives on this rank alone, as if every rank held what this one does.

Ranks read different samples and so make different runs. A real collective would wait for ever.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from ..core import private, tree
from . import machine


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextlib.contextmanager
def answered_alone() -> Iterator[None]:
    """For this thread's calls. It does nothing unless a process group has been started."""
    real = {name: vars(dist.ProcessGroup)[name] for name in private.collectives()} if is_distributed() else {}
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
        with machine.own_code():
            private.ANSWERING_COLLECTIVES.require()
            answer = getattr(private.lone_group(group.rank(), group.size()), name)
        work = answer(*args, **kwargs)
        if name in private.LEFT_UNFILLED and args:
            _fill(tree.tensors(args[0]), tree.tensors(args[1:2]), group.rank())
        return work

    return collective


@torch.no_grad()
def _fill(outputs: list[torch.Tensor], inputs: list[torch.Tensor], rank: int) -> None:
    """Each output gets this rank's part of what it sent, or zeros if it sent nothing."""
    sent = torch.cat([tensor.flatten() for tensor in inputs]) if inputs else None
    for output in outputs:
        if sent is None or not len(sent):
            output.zero_()
        else:
            places = (torch.arange(output.numel(), device=sent.device) + rank * output.numel()) % len(sent)
            output.copy_(sent[places].view(output.shape))
