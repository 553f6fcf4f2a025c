"""Tell the referee of each collective before gloo makes it, so that no rank waits in gloo or is aborted by it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ...core import private, tree
from ..no_gpu.machine import AbsentGpus
from ..replay.kept import SMALL
from ..replay.modules import ModuleReplay
from . import nccl
from .link import Link, name_of_the_call
from .messages import RECEIVE, SEND, Await, Collective, Go, Transfer

Function = Callable[..., Any]
_TRANSFERS = {"send": SEND, "recv": RECEIVE, "recv_anysource": RECEIVE}
_ALL_TO_ALL = ("alltoall", "alltoall_base", "all_to_all_single")


class _Pending(NamedTuple):
    """A call that has not blocked, and that some rank had yet to make."""

    ticket: int
    name: str
    tensors: list[torch.Tensor]


class _Done:
    """In place of the work of a collective that was skipped."""

    def wait(self) -> bool:
        return True


class Collectives:
    """Each method that takes an original returns a stand-in for that."""

    def __init__(self, link: Link, modules: ModuleReplay, gpus: AbsentGpus) -> None:
        self.link, self.modules, self.gpus, self.timeline = link, modules, gpus, link.timeline
        self._pending: weakref.WeakKeyDictionary[Any, _Pending] = weakref.WeakKeyDictionary()  # by their works
        self._computed_at_last_broadcast = -1  # a count of steps
        self._originals: dict[str, Function] = {}

    def method(self, name: str, original: Function) -> Function:
        """For a method of ProcessGroup, through which every collective of `torch.distributed` goes."""
        self._originals[name] = original

        @functools.wraps(original)
        def collective(group: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.link.applies() or not group.group_name:
                return original(group, *args, **kwargs)
            self._keep_from_replay()
            with self.modules.switch.off():
                if name in _TRANSFERS:
                    return self._transfer(name, original, group, args)
                return self._collective(name, original, group, args, kwargs)

        return collective

    def add_up(self, group: Any, tensor: torch.Tensor) -> None:
        """Sum a tensor over ranks that have met already."""
        self._originals["allreduce"](group, [tensor]).wait()

    def _keep_from_replay(self) -> None:
        """A module that makes a collective must make it in every step, since another rank may compute that step."""
        if self.modules.watch is not None:
            self.modules.watch.trace()
        elif self.modules.gradients.are_wanted:  # a backward makes it, for some module that has been computed
            for member in (member for body in self.timeline.step.models for member in body.members):
                if not member.is_torchs:
                    member.open()

    def _collective(self, name: str, original: Function, group: Any, args: Any, kwargs: Any) -> Any:
        options = kwargs.get("opts", args[-1] if args else None)
        blocks = name == "monitored_barrier" or not getattr(options, "asyncOp", True)
        outputs, inputs = tree.tensors(args[:1]), tree.tensors(args[1:2])
        by_padding = name == "allgather" and self.gpus.are_used and nccl.gathers_unlike_shapes(group, outputs, inputs)
        is_real = not (blocks and name in ("allreduce", "broadcast") and self._is_made_up(outputs))
        call = Collective(
            group.group_name,
            self.link.members(group),
            name,
            (_terms(name, outputs, inputs), getattr(options, "rootRank", None)),
            _parts(args, group.size()) if name in _ALL_TO_ALL else None,
            blocks or by_padding,
            is_real,
        )
        go = self.link.ask(call, tensors=inputs[:1] or outputs[:1])
        if not go.is_real_everywhere:
            self.timeline.skip_exchange()
            return _Done()
        if by_padding:
            return nccl.gather_by_padding(original, group, outputs, inputs[0])
        if self.gpus.are_used:
            args = nccl.flattened(name, args)
        return self._noted(original(group, *args, **kwargs), go, inputs[:1] or outputs[:1])

    def _is_made_up(self, tensors: list[torch.Tensor]) -> bool:
        """Whether these are large gradients or weights of a replayed step, as where a script averages them itself."""
        step = self.timeline.step
        if not step.is_skipping or not step.trains:
            return False
        shapes = self.modules.bodies.weight_shapes
        are_large = all(tensor.is_floating_point() and tensor.numel() > SMALL for tensor in tensors)
        return are_large and (not step.has_updated or all(tensor.shape in shapes for tensor in tensors))

    def _transfer(self, name: str, original: Function, group: Any, args: Any) -> Any:
        tensors, *place, tag = args
        peer = self.link.members(group)[place[0]] if place else None
        call = Transfer(group.group_name, _TRANSFERS[name], peer, tag, sum(map(_bytes_of, tensors)))
        go = self.link.ask(call, tensors=tensors)
        return self._noted(original(group, *args), go, tensors)

    def _noted(self, work: Any, go: Go, tensors: list[torch.Tensor]) -> Any:
        if work is not None and go.ticket:
            self._pending[work] = _Pending(go.ticket, name_of_the_call(), tensors)
        return work

    def waiting(self, original: Function) -> Function:
        """For the `wait` of a work, or of its future."""

        @functools.wraps(original)
        def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
            if self.link.applies() and work in self._pending:
                ticket, name, tensors = self._pending.pop(work)
                self.link.ask(Await(ticket), name, tensors)
            return original(work, *args, **kwargs)

        return wait

    def passing_on(self, original: Function) -> Function:
        """For a method that gives a future, which ends only after a work or another future has."""

        @functools.wraps(original)
        def future_of(source: Any, /, *args: Any) -> Any:
            future = original(source, *args)
            if source in self._pending:
                self._pending[future] = self._pending[source]
            return future

        return future_of

    def comparing_weights(self, original: Function) -> Function:
        """torch itself raises if the ranks' models differ."""

        @functools.wraps(original)
        def compare(group: Any, *args: Any) -> Any:
            if self.link.applies():
                self.link.ask(Collective(group.group_name, self.link.members(group), private.COMPARING_WEIGHTS))
            return original(group, *args)

        return compare

    def broadcasting_state(self, original: Function) -> Function:
        """DistributedDataParallel sends its buffers before each forward. Replayed steps leave them as they are."""

        @functools.wraps(original)
        def broadcast(group: Any, tensors: list[torch.Tensor], *args: Any) -> Any:
            if not self.link.applies():
                return original(group, tensors, *args) if self.link.is_the_scripts() else None
            timeline = self.timeline
            may_differ = timeline.step.is_computed or timeline.steps_computed != self._computed_at_last_broadcast
            self._computed_at_last_broadcast = timeline.steps_computed
            with self.modules.switch.off():
                is_real = may_differ or not self.modules.is_in_a_wrapper
                members, terms = self.link.members(group), sum(map(_bytes_of, tensors))
                call = Collective(group.group_name, members, private.BROADCASTING_STATE, terms, is_real=is_real)
                if self.link.ask(call).is_real_anywhere:
                    original(group, tensors, *args)
            return None

        return broadcast


def _bytes_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _terms(name: str, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
    """Return the lengths and types that must be equal on all ranks. Only a root has the list to gather into."""
    if name in _ALL_TO_ALL:
        return None
    shared = inputs if name.startswith(("gather", "reduce_scatter")) else outputs
    return [(tensor.numel(), str(tensor.dtype)) for tensor in shared]


def _parts(args: Any, size: int) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Return the bytes that an all-to-all sends to each member, and those that it expects from each."""
    if isinstance(args[0], list):
        expected, sent = (tuple(map(_bytes_of, tensors)) for tensors in args[:2])
    else:
        expected, sent = _split_bytes(args[0], args[2], size), _split_bytes(args[1], args[3], size)
    return (sent, expected) if len(sent) == len(expected) == size else None  # or torch will refuse the call


def _split_bytes(tensor: torch.Tensor, rows: list[int], size: int) -> tuple[int, ...]:
    if not rows:
        return (_bytes_of(tensor) // size,) * size
    return tuple(count * tensor.shape[1:].numel() * tensor.element_size() for count in rows)
