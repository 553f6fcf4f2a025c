"""In the worker: note which calls of the user's source lead to which of their functions, while a model is compared."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from ..core.code import is_users_frame
from ..record.locate import profiled
from ..source.callers import CallEnd, Observed
from .sources import Loaded


@contextlib.contextmanager
def observing(loaded: Loaded, observed: Observed) -> Iterator[None]:
    """Add this model, and the calls that are made meanwhile, to what is observed."""
    observed.add_model(loaded.model)
    for root in (loaded.options[name] for name in ("loss", "step") if loaded.options.get(name) is not None):
        observed.roots.update(
            [root.__name__] if inspect.isroutine(root) else [cls.__name__ for cls in type(root).__mro__]
        )
    stacks: set[tuple[CodeType, tuple[tuple[CodeType, int, int], ...]]] = set()

    def see(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and is_users_frame(frame):
            stacks.add((frame.f_code, tuple(_users_callers(frame))))

    with profiled(see):
        yield
    for code, callers in stacks:
        ends = observed.calls.setdefault((os.path.realpath(code.co_filename), code.co_firstlineno), set())
        ends.update(CallEnd.of(*caller) for caller in callers)


def _users_callers(frame: FrameType) -> Iterator[tuple[CodeType, int, int]]:
    outer = frame.f_back
    while outer is not None:
        if is_users_frame(outer):
            yield outer.f_code, outer.f_lasti, outer.f_lineno
        outer = outer.f_back
