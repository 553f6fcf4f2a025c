"""See the calls of autograd Functions, which no mode is shown."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch

from .features import Feature

_local = threading.local()
_lock = threading.RLock()


def _a_function_is_seen() -> bool:
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return x * 2

    seen = []

    def watcher(cls: type, forward: Any, context: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
        seen.extend([cls, _class_of(*context)])
        return forward(*context, *args, **kwargs)

    with watching_functions(watcher):
        Doubling.apply(torch.ones(1, device="cpu"))
    return seen == [Doubling, Doubling]


WATCHING_FUNCTIONS = Feature(
    "fxguard cannot see a model's own autograd Functions, so it proves no size from shapes and repairs no such kernel",
    _a_function_is_seen,
)


@contextlib.contextmanager
def watching_functions(watcher: Callable[..., Any]) -> Iterator[None]:
    """Route this thread's calls of any `autograd.Function.forward` to `watcher(cls, forward, context, args, kwargs)`.

    `apply` is C code and libraries bind it to an alias at import, so it cannot be patched. But it looks `forward` up
    on the class at each call, and a property on the metaclass sees that. `context` is `(ctx,)` or empty.
    """
    if not WATCHING_FUNCTIONS.works:
        yield
        return
    meta: Any = type(torch.autograd.Function)

    def lookup(cls: Any) -> Any:
        forward = next(vars(base)["forward"] for base in cls.__mro__ if "forward" in vars(base))
        forward = forward.__get__(None, cls) if hasattr(forward, "__get__") else forward
        current = getattr(_local, "watcher", None)
        if current is None:
            return forward
        split = int(cls.setup_context is torch.autograd.Function.setup_context)  # whether forward takes a `ctx`
        return functools.wraps(forward)(lambda *args, **kw: current(cls, forward, args[:split], args[split:], kw))

    def assign(cls: Any, forward: Any) -> None:
        del meta.forward
        try:
            cls.forward = forward
        finally:
            meta.forward = property(lookup, assign)

    with _lock:
        outermost, previous = "forward" not in vars(meta), getattr(_local, "watcher", None)
        try:
            _local.watcher = watcher
            if outermost:
                meta.forward = property(lookup, assign)
            yield
        finally:
            _local.watcher = previous
            if outermost:
                del meta.forward


def backward_context(frame: FrameType) -> tuple[Any, type] | None:
    """The `ctx` and class of the Function whose backward this frame is about to call."""
    context = frame.f_locals.get("self")
    cls = _class_of(context)
    return None if cls is None else (context, cls)


def _class_of(context: Any) -> type | None:
    """The Function that a `ctx` belongs to. None for any other object."""
    is_a_context = isinstance(context, torch.autograd.function.FunctionCtx)
    return getattr(context, "_forward_cls", None) if is_a_context else None
