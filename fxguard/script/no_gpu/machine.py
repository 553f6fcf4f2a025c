"""Answer a script's questions about GPUs, and do its housekeeping for them, on a machine where it gets none."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from ...core.code import Owner
from ..account import Cause, Stop
from ..inside import stack
from ..inside.ending import imitated
from ..inside.process import ScriptProcess
from ..inside.switch import Switch
from . import answers, calls

Function = Callable[..., Any]
#: These count the GPUs for the script, to start a rank on each.
_LAUNCHERS = ("torch.distributed.run", "accelerate.commands.launch")
IN_A_FORKED_WORKER = "CUDA cannot be used in a loader's worker that is forked after it has started"


class AbsentGpus:
    """torch's own code is always told that there is no GPU, and so takes its ways for the CPU."""

    def __init__(self, process: ScriptProcess, switch: Switch) -> None:
        self.process, self.switch, self.account = process, switch, process.account
        self.count = process.orders.gpus  # what the script is told; None leaves it to pick its own device
        self.are_absent = self.count is not None or not _real_count()
        self.was_asked = False  # whether there is one, or how many
        self._current = 0
        self._user = 0  # the process that has first used one
        if self.are_absent:
            switch.moves, switch.to_the_cpu = calls.MOVES, functools.partial(calls.on_the_cpu, self.note_use)

    @property
    def are_used(self) -> bool:
        return self.account.names_cuda

    def note_use(self) -> None:
        """Take note that the script has named CUDA."""
        if not self._user:
            self._user = os.getpid()
            torch.cuda.default_generators = (torch.Generator(),) * answers.MOST_GPUS  # type: ignore[assignment]
            warnings.filterwarnings("ignore", ".*(CUDA is not available|no accelerator is found)")
        if self._user != os.getpid() and torch.utils.data.get_worker_info() is not None:
            raise imitated(RuntimeError(IN_A_FORKED_WORKER))
        self.account.names_cuda = self.switch.stays = True

    def leave_real_ones(self) -> None:
        """Several ranks always run on the CPU. On a machine with GPUs, that takes another attempt."""
        if not self.are_absent:
            self.process.halt(Stop(Cause.AGAIN, wishes={"gpus": _real_count()}))

    def patches(self) -> dict[str, Function]:
        """Return each patch by its place."""
        if not self.are_absent:
            return {}
        patches: dict[str, Function] = {
            "torch.cuda:set_device": functools.partial(self._answering, self._set_device),
            "torch.cuda:current_device": functools.partial(self._answering, lambda: self._current),
            "torch.cuda:is_bf16_supported": functools.partial(self._asked, lambda: self.are_used or bool(self.count)),
            "torch.accelerator:set_device_index": functools.partial(self._answering, self._set_device),
            "torch.accelerator:current_device_index": functools.partial(self._answering, lambda: self._current),
            "torch.accelerator:synchronize": functools.partial(self._answering, lambda *_, **__: None),
            "torch:Tensor.record_stream": lambda _: answers.IdleStream.record,
            "torch:Tensor.get_device": self._telling_the_device,
            "torch:UntypedStorage.cuda": self._keeping_a_storage,
            "torch:TypedStorage.cuda": self._keeping_a_storage,
            "torch.amp:GradScaler.__init__": self._scaling,
            "threading:Thread.start": self._starting_a_thread,
            **calls.patches(self.note_use),
        }
        if self.count:
            patches["torch.accelerator:current_accelerator"] = functools.partial(self._answering, _cuda)
        for home in ("torch.cuda", "torch.accelerator"):
            patches[f"{home}:is_available"] = functools.partial(self._asked, lambda: bool(self.count))
            patches[f"{home}:device_count"] = functools.partial(self._asked, self._counted)
        for name, answer in answers.NEEDING_A_GPU.items():
            patches[f"torch.cuda:{name}"] = functools.partial(self._answering, functools.partial(_ignoring, answer))
        for name, answer in answers.ONCE_IN_USE.items():
            patches[f"torch.cuda:{name}"] = functools.partial(self._once_in_use, answer)
        for name in answers.TENSOR_TYPES:
            patches[f"torch.cuda:{name}Tensor"] = lambda _, name=name: getattr(torch, f"{name}Tensor")
        return patches

    def _once_in_use(self, answer: Callable[[], Any], original: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.are_used or self.count:
                return answer()
            try:
                return original(*args, **kwargs)
            except (RuntimeError, AssertionError):  # torch has tried to start CUDA
                self.note_use()
                return answer()

        return call

    def _asked(self, answer: Callable[[], Any], original: Function) -> Function:
        """For a question that a script may ask to pick its device."""

        @functools.wraps(original)
        def ask(*_: Any, **__: Any) -> Any:
            if not _is_the_scripts(sys._getframe(1)):
                return False
            self.was_asked = True
            return answer()

        return ask

    def _counted(self) -> int:
        caller = sys._getframe(2)
        if stack.is_users(caller) or _module_of(caller) in _LAUNCHERS:
            self.account.has_counted_gpus = True
        if self.count is None and self.are_used:
            return self.local_ranks
        return self.count or 0

    @property
    def local_ranks(self) -> int:
        known = os.environ.get("LOCAL_WORLD_SIZE", "")
        return int(known) if known.isdigit() else max(self.account.ranks, 1)

    def _answering(self, answer: Function, original: Any) -> Any:
        """For a function or a class that needs a GPU."""

        depth = 1 + inspect.isclass(original)  # of the caller's frame

        def call(*args: Any, **kwargs: Any) -> Any:
            caller = sys._getframe(depth)
            if not _is_the_scripts(caller):
                return original(*args, **kwargs)
            if not self.count and not self.are_used and not stack.is_users(caller):
                return original(*args, **kwargs)  # a library asks only where it can do without
            self.note_use()
            return answer(*args, **kwargs)

        if not inspect.isclass(original):
            return functools.wraps(original)(call)
        return calls.class_made_by(call, original)

    def _set_device(self, device: Any) -> None:
        self._current = device if isinstance(device, int) else torch.device(device).index or 0

    def _telling_the_device(self, original: Function) -> Function:
        def get_device(tensor: torch.Tensor) -> int:
            return self._current if self.are_used and _is_the_scripts(sys._getframe(1)) else -1

        return get_device

    def _keeping_a_storage(self, original: Function) -> Function:
        @functools.wraps(original)
        def cuda(storage: Any, *_: Any, **__: Any) -> Any:
            self.note_use()
            return storage

        return cuda

    def _scaling(self, original: Function) -> Function:
        @functools.wraps(original)
        def make(scaler: Any, device: str = "cuda", *args: Any, **kwargs: Any) -> None:
            is_for_a_gpu = device == "cuda" and (self.are_used or self.count)
            original(scaler, "cpu" if is_for_a_gpu else device, *args, **kwargs)

        return make

    def _starting_a_thread(self, original: Function) -> Function:
        """A thread that fetches ahead often moves its batches too, and torch's modes do not pass to a new thread."""

        @functools.wraps(original)
        def start(thread: Any) -> None:
            if self.are_used or self.count:
                thread.run = functools.partial(_run_under, self.switch, thread.run)
            original(thread)

        return start


def _cuda(check_available: bool = False) -> torch.device:
    return torch.device("cuda")


def _run_under(switch: Switch, function: Function) -> None:
    with switch:
        function()


def _ignoring(answer: Callable[[], Any], *_: Any, **__: Any) -> Any:
    return answer()


def _module_of(frame: FrameType) -> str:
    spec = frame.f_globals.get("__spec__")  # under `python -m`, its name is `__main__`
    return spec.name if spec else ""


def _is_the_scripts(caller: FrameType) -> bool:
    """Whether the caller is the user's or a library's code."""
    return stack.owner_of(caller.f_code) in (Owner.USER, Owner.LIBRARY) or _module_of(caller) in _LAUNCHERS


def _real_count() -> int:
    """Unlike `is_available`, this does not start CUDA's driver, after which a script could not fork."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.cuda.device_count()
