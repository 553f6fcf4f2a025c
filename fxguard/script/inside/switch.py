"""Turn the dry run's watching and replay off for a while, and on again."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from typing import Any

from torch.overrides import TorchFunctionMode

from ...core import private

#: It is given a torch function, its arguments and its keywords, and makes the call or stands in for it.
Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


class Switch(TorchFunctionMode):
    """While it is on, it shows each torch call of the script's own thread to `handler`. Others are left alone."""

    def __init__(self) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.is_on = True
        self.handler: Handler = lambda function, args, kwargs: function(*args, **kwargs)
        #: Where there is no GPU, it returns the call to make in place of one that may name a device. It acts in all
        #: threads, and while the switch is off too.
        self.to_the_cpu: Handler | None = None
        self.moves: Collection[Any] = ()  # the functions that name one other than by a keyword
        self.stays = False  # on torch's stack of modes, since the script has named CUDA

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.to_the_cpu and (func in self.moves or "device" in kwargs or "pin_memory" in kwargs):
            func, args, kwargs = self.to_the_cpu(func, args, kwargs)
        if self.is_on and threading.get_ident() == self.thread:
            return self.handler(func, args, kwargs)
        return func(*args, **kwargs)

    def applies(self) -> bool:
        return self.is_on and threading.get_ident() == self.thread

    def leave(self) -> None:
        """Turn it off in a forked process. It stays on torch's stack, since that process may yet name a device."""
        self.is_on, self.thread = False, -1

    def lift(self) -> None:
        """Take it off torch's stack for good, in a loader's worker, unless the script has named CUDA."""
        if not self.stays and private.is_innermost_mode(self):
            self.__exit__(None, None, None)

    def come_back(self) -> None:
        """Turn it on in a forked process that turns out to be a rank."""
        self.is_on, self.thread = True, threading.get_ident()

    def off(self) -> _Off:
        return _Off(self)


class _Off:
    """Also takes the mode off torch's stack if it can, since MultiheadAttention takes another path under any."""

    __slots__ = ("is_lifted", "switch", "was_on")

    def __init__(self, switch: Switch) -> None:
        self.switch = switch

    def __enter__(self) -> _Off:
        switch = self.switch
        self.was_on = switch.applies()
        self.is_lifted = self.was_on and not switch.stays and private.is_innermost_mode(switch)
        if self.was_on:
            switch.is_on = False
        if self.is_lifted:
            switch.__exit__(None, None, None)
        return self

    def __exit__(self, *_: object) -> None:
        if self.is_lifted:
            self.switch.__enter__()
        if self.was_on:
            self.switch.is_on = True

    def call_with_it_on(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.__exit__()
        try:
            return function(*args, **kwargs)
        finally:
            self.__enter__()
