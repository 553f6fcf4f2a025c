"""Call a function in a forked process, whose memory and open files are its own."""

from __future__ import annotations

import contextlib
import gc
import io
import math
import multiprocessing
import os
import pickle
import re
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from ... import confine
from ...confine import inherited, kernel

#: Is told how many samples have been read.
Tell = Callable[[int], None]
#: Runs in the child, and gives the function that answers its calls.
Setup = Callable[[Tell], Callable[..., Any]]

IS_POSSIBLE = sys.platform == "linux"  # elsewhere a fork is unsafe or unknown
_PATIENCE = 60  # seconds with no word from the child
_TOLD_EVERY = 0.05  # seconds
_NOT_AFTER_A_FORK = re.compile(r"forked subprocess|initialization error|in combination with fork")
_is_child = False


class Unfit(BaseException):
    """The work cannot be done in a child: it needs CUDA or its parent's threads, or its result cannot be sent."""


class Died(Unfit):
    """The child has ended in the middle of a call."""


def raise_if_forked(error: BaseException) -> None:
    """Raise Unfit for an error that the code meets only because it is in a child."""
    if _is_child and _NOT_AFTER_A_FORK.search(str(error)):
        raise Unfit from error


class Child:
    """Make it in a room. What it writes goes to that room's scratch space, and the kernel refuses the rest."""

    def __init__(self, setup: Setup) -> None:
        room = confine.current()
        assert room is not None
        self.connection, theirs = multiprocessing.Pipe()
        _flush_output()  # or both would print what is waiting
        with confine.suspended():
            folder = room.scratch.folder("children")
            try:
                self.process = os.fork()
            except OSError as error:  # it may lack the memory
                raise Unfit from error
            if not self.process:
                self.connection.close()
                _live(theirs, setup, room, folder)
        theirs.close()

    def call(self, args: tuple[Any, ...], tell: Tell) -> Any:
        """Call the function in the child, and return its result. Raises what the function has raised, or Unfit."""
        try:
            self.connection.send_bytes(_packed(args))
            while self.connection.poll(_PATIENCE):
                kind, value = _unpacked(self.connection.recv_bytes())
                if kind == "returned":
                    return value
                if kind == "raised":
                    break
                tell(value)
            else:
                raise Unfit
        except (EOFError, OSError) as error:
            raise Died from error
        raise value

    def close(self) -> None:
        if self.connection.closed:
            return
        self.connection.close()
        with confine.suspended():
            for kill in (os.killpg, os.kill):  # a stream's workers are in its group, once it has made that
                with contextlib.suppress(ProcessLookupError):
                    kill(self.process, signal.SIGKILL)
            with contextlib.suppress(ChildProcessError):
                os.waitpid(self.process, 0)


def _live(connection: Any, setup: Setup, room: confine.Room, folder: str) -> NoReturn:
    """Serve calls in the child until it is ended. It never returns into its parent's code."""
    global _is_child
    try:
        _is_child = True
        gc.freeze()  # the parent's garbage is not the child's to finalise
        os.setpgid(0, 0)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):  # such as one that saves a checkpoint
                signal.signal(number, signal.SIG_DFL)
        torch.set_num_threads(1)  # as in torch's own workers: OpenMP's threads are gone
        inherited.part_from_parent()
        kernel.take_over_process(folder)
        with confine.inside(room), confine.confined():
            _serve(connection, setup(_telling(connection)))
    finally:
        os._exit(0)


def _telling(connection: Any) -> Tell:
    """Return a function that passes a count on to the parent, though no more often than it can be shown."""
    told_at = -math.inf

    def tell(count: int) -> None:
        nonlocal told_at
        if (now := time.monotonic()) >= told_at + _TOLD_EVERY:
            told_at = now
            connection.send_bytes(pickle.dumps(("told", count)))

    return tell


def _serve(connection: Any, answer: Callable[..., Any]) -> None:
    while True:
        request = connection.recv_bytes()
        try:
            reply = _packed(("returned", answer(*_unpacked(request))))
        except BaseException as error:
            try:
                reply = _packed(("raised", error))
            except Unfit:
                reply = _packed(("raised", Unfit()))
        _flush_output()
        connection.send_bytes(reply)


def _flush_output() -> None:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


class _Packer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Pickle a view as a tensor of its own, since it would take all of its base along."""
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_nested
        if is_plain and value.untyped_storage().nbytes() > value.numel() * value.element_size():
            own = value.detach().clone().requires_grad_(value.requires_grad)
            vars(own).update(vars(value))
            return own.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


def _packed(value: Any) -> bytes:
    buffer = io.BytesIO()
    try:
        _Packer(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except Exception as error:  # such as an instance of a class that is local to a function
        raise Unfit from error
    return buffer.getvalue()


def _unpacked(content: bytes) -> Any:
    try:
        return pickle.loads(content)
    except Exception as error:
        raise Unfit from error
