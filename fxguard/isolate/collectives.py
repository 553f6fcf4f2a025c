"""Answer a run's collectives on this rank alone, as if every rank did what this one does.

Ranks read different samples and so make different runs. A real collective would wait for ever. What another rank would
send cannot always be known. The answer is then a guess, and a failure that may come from one is not the model's.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from .. import confine
from ..confine import stand_ins
from ..core import private, tree
from . import guesses, machine, world


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


@contextlib.contextmanager
def answered_alone() -> Iterator[None]:
    """Answer this thread's collectives without the other ranks, inside a room.

    With no process group it does nothing.
    """
    if not is_distributed():
        yield
        return
    real = {name: vars(dist.ProcessGroup)[name] for name in private.collectives()}
    for module in (dist, dist.distributed_c10d):
        for name in ("broadcast_object_list", "scatter_object_list", "recv_object_list"):
            stand_ins.replace_method(module, name, _receive_objects)
    try:
        for name, method in real.items():
            setattr(dist.ProcessGroup, name, _stand_in(name, method, threading.get_ident()))
        with _RefusingFunctional():
            yield
    finally:
        for name, method in real.items():
            setattr(dist.ProcessGroup, name, method)


def _note_guess(name: str) -> None:
    guesses.note(f"{name}, whose real answer only another rank has", guesses.Effect.VALUES_THAT_MAY_STEER)


def _stand_in(name: str, method: Any, thread: int) -> Callable[..., Any]:
    def collective(group: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return method.__get__(group)(*args, **kwargs)
        if private.faking():
            raise private.fake_limitation(f"it makes a collective call ({name})")
        world.require_current_size(name, args)
        with machine.own_code():
            private.ANSWERING_COLLECTIVES.require()
            answer = getattr(private.lone_group(group.rank(), group.size()), name)
        work = answer(*args, **kwargs)
        if args:
            _complete(name, group.rank(), group.size(), (*args, *kwargs.values()))
        return work

    return collective


@torch.no_grad()
def _complete(name: str, rank: int, ranks: int, args: tuple[Any, ...]) -> None:
    """Do what the lone group leaves undone. Outputs come first among the arguments, and then any inputs."""
    outputs, inputs = tree.tensors(args[0]), tree.tensors(args[1:2])
    if name in private.LEFT_UNFILLED:
        _fill(outputs, inputs, rank)
    if "reduce" in name:
        for output in outputs:
            _reduce(output, _operation(args), rank, ranks, may_have_slots="scatter" not in name)
    elif name in ("broadcast", "scatter") or name.startswith("recv"):
        roots = [getattr(arg, "rootRank", arg) for arg in args if hasattr(arg, "rootRank") or type(arg) is int]
        if name.startswith("recv") or roots[:1] != [rank]:  # a broadcast leaves what this rank has, as a replica would
            _note_guess(f"a {name}")


def _fill(outputs: list[torch.Tensor], inputs: list[torch.Tensor], rank: int) -> None:
    """Give each output this rank's part of what it sent, or zeros if it sent nothing."""
    sent = torch.cat([tensor.flatten() for tensor in inputs]) if inputs else None
    for output in outputs:
        if sent is None or not len(sent):
            output.zero_()
        else:
            places = (torch.arange(output.numel(), device=sent.device) + rank * output.numel()) % len(sent)
            output.copy_(sent[places].view(output.shape))


def _operation(args: tuple[Any, ...]) -> Any:
    for arg in args:
        if isinstance(operation := getattr(arg, "reduceOp", arg), (dist.ReduceOp, dist.ReduceOp.RedOpType)):
            return operation
    return dist.ReduceOp.SUM


def _reduce(tensor: torch.Tensor, operation: Any, rank: int, ranks: int, may_have_slots: bool) -> None:
    """Reduce a tensor in place, as if each rank held the same.

    The mean, the largest and the smallest of equal values are those values.
    """
    if may_have_slots and (slots := _slots(tensor, rank, ranks)) and operation != dist.ReduceOp.MIN:
        own = slots[rank] / ranks if operation == dist.ReduceOp.AVG else slots[rank].clone()
        for slot in slots:
            slot.copy_(own)
    elif operation == dist.ReduceOp.SUM and tensor.dtype != torch.bool:
        tensor.mul_(ranks)
    elif operation == dist.ReduceOp.PRODUCT:
        tensor.pow_(ranks)


def _slots(tensor: torch.Tensor, rank: int, ranks: int) -> tuple[torch.Tensor, ...]:
    """Return the tensor's parts, if only this rank's is filled. That is how a sum serves to gather."""
    if ranks < 2 or not tensor.dim() or not len(tensor) or len(tensor) % ranks or tensor.layout != torch.strided:
        return ()
    slots = tensor.chunk(ranks)
    is_filled = [bool(slot.any()) for slot in slots]
    return slots if is_filled[rank] and sum(is_filled) == 1 else ()


def _receive_objects(room: confine.Room, original: Any, objects: list[Any], *args: Any, **kwargs: Any) -> None:
    """Receive nothing, so that the list keeps what this rank has put there. torch would unpickle an empty buffer."""
    if not room.is_strict:  # it is in no run
        original(objects, *args, **kwargs)
        return
    name, given = original.__name__, [*args]
    sent = (given.pop(0) if given else kwargs.get("scatter_object_input_list")) if name.startswith("scatter") else None
    source = given[0] if given else kwargs.get("src", kwargs.get("group_src"))
    if name.startswith("recv") or dist.get_rank() != (source or 0):
        _note_guess(name)
    elif sent:
        objects[0] = sent[dist.get_rank() % len(sent)]


class _RefusingFunctional(TorchFunctionMode):
    """The collectives that DTensor makes are operators, which go to the other ranks in compiled code."""

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if private.is_functional_collective(func):
            confine.refuse("makes a functional collective, which fxguard cannot answer for the other ranks")
        return func(*args, **(kwargs or {}))
