"""A rank's line to the referee."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from multiprocessing.connection import Client, Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ... import confine
from ...core.code import Owner
from ...core.location import Location
from ..account import Wait
from ..inside import stack
from ..inside.timeline import Timeline
from ..replay.signature import spell_shapes
from .messages import Await, Collective, Go, Halt, Join, Leave, Transfer
from .referee import SOCKET, short_path
from .turns import Turns

WRAPPER = "DistributedDataParallel"
BACKWARD = f"the backward of {WRAPPER}"
_TO_LET_GO = 0.05  # seconds in which gloo's threads drop their tensors; during Python's shutdown that would abort it


class Link:
    """Only the thread that has joined the group is heard. The collectives of others go straight to gloo."""

    def __init__(self, timeline: Timeline) -> None:
        self.timeline, self.process = timeline, timeline.process
        self._connection: Connection | None = None
        self._thread = 0
        self._members: dict[str, tuple[int, ...]] = {}  # by a group's name
        self.norms_since_backward = 0  # the calls of SyncBatchNorm that span all ranks
        self.turns = Turns(timeline)
        self.process.leave_ranks = self.leave
        os.register_at_fork(after_in_child=self._close)

    def applies(self) -> bool:
        return self._connection is not None and threading.get_ident() == self._thread and self.is_the_scripts()

    def is_the_scripts(self) -> bool:
        """Whether the running code is the script's own, and no run of the engine's, which no other rank makes."""
        room = confine.current()
        return room is None or room.holds_a_script

    def join(self, join: Join) -> int:
        """Wait until all ranks have joined, and return the number of their world."""
        self.leave(has_failed=False)
        account = self.timeline.account
        account.rank, account.ranks = join.rank, join.size
        self.timeline.orders = self.process.orders.for_rank(join.rank, join.size)
        with confine.suspended(), short_path(self.process.orders.folder, SOCKET) as path:
            self._connection = Client(path)
        self._thread, self._members = threading.get_ident(), {}
        self._connection.send(join)
        account.world = self._connection.recv()
        self.process.report()
        return account.world

    def leave(self, has_failed: bool) -> None:
        """A rank that has failed stays, or its launcher would end the others before they have said where they are."""
        if self._connection is None:
            return
        self.process.report()
        self.turns.give_back()
        self._connection.send(Leave(has_failed))
        if has_failed:
            _stay()
        self._close()
        threading.Event().wait(_TO_LET_GO)

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def members(self, group: Any) -> tuple[int, ...]:
        if group.group_name not in self._members:
            self._members[group.group_name] = tuple(dist.get_process_group_ranks(group))
        return self._members[group.group_name]

    def meet(self, group: Any, name: str, terms: object = None, is_real: bool = True) -> Go:
        """Wait until every member of the group has come to a call of this name."""
        return self.ask(Collective(group.group_name, self.members(group), name, terms, is_real=is_real), name)

    def ask(self, message: Collective | Transfer | Await, name: str = "", tensors: Sequence[torch.Tensor] = ()) -> Go:
        """Return once the call may be made. If it never may, `tensors` and `name`, or else torch's own, describe it."""
        assert self._connection is not None
        self.turns.give_back()
        self._connection.send(message)
        answer = self._connection.recv()
        if isinstance(answer, Halt):
            self.timeline.account.wait = self._wait(name or name_of_the_call(), answer, tensors)
            self.process.report()
            self._connection.send(answer)
            _stay()
        return answer

    def _wait(self, name: str, halt: Halt, tensors: Sequence[torch.Tensor]) -> Wait:
        frame, timeline = sys._getframe(), self.timeline
        innermost = stack.users_line(frame) or Location(sys.argv[0], 1)
        lines = (innermost, *stack.users_lines(frame)[1:])
        kinds = ", ".join(dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in tensors))
        spelt = f"{spell_shapes([tensor.shape for tensor in tensors])} of {kinds}" if tensors else "other tensors"
        is_in_backward = name.startswith("the backward")
        steps = timeline.training_steps_made - is_in_backward
        return Wait(name, lines, is_in_backward or WRAPPER in name, halt.is_unequal, spelt, timeline.when(), steps)


def name_of_the_call() -> str:
    """Return the outermost function of torch's through which the user's code has come here."""
    name = "a collective"
    for frame, _ in traceback.walk_stack(sys._getframe()):
        code = frame.f_code
        if stack.owner_of(code) in (Owner.USER, Owner.LIBRARY):
            break
        module = frame.f_globals.get("__name__")
        if module == "torch.distributed.distributed_c10d":
            name = code.co_name
        elif module == "torch.distributed.algorithms.join":
            name = "join"
        elif module == torch.nn.parallel.DistributedDataParallel.__module__:
            name = f"the {'construction' if code.co_name == '__init__' else 'forward'} of {WRAPPER}"
    return name


def _stay() -> NoReturn:
    """Wait for the command to end this process. A launcher's signals do not."""
    while True:
        with contextlib.suppress(BaseException):
            threading.Event().wait()
