"""Turn the dry run's watching and replay off for a while, and on again."""

from __future__ import annotations

import threading
from collections.abc import Callable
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

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if self.is_on and threading.get_ident() == self.thread:
            return self.handler(func, args, kwargs or {})
        return func(*args, **(kwargs or {}))

    def applies(self) -> bool:
        return self.is_on and threading.get_ident() == self.thread

    def leave(self) -> None:
        """Turn it off for good, as in a loader's worker."""
        self.is_on, self.thread = False, -1
        if private.is_innermost_mode(self):
            self.__exit__(None, None, None)

    def off(self) -> _Off:
        return _Off(self)


class _Off:
    """Also takes the mode off torch's stack, since layers such as MultiheadAttention take another path under any."""

    __slots__ = ("is_lifted", "switch", "was_on")

    def __init__(self, switch: Switch) -> None:
        self.switch = switch

    def __enter__(self) -> _Off:
        switch = self.switch
        self.was_on = switch.applies()
        self.is_lifted = self.was_on and private.is_innermost_mode(switch)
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
