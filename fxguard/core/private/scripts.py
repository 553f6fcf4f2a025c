"""TorchScript, which torch is taking out name by name. Where a name is gone, so is what it stood for."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .features import Feature

_jit: Any = getattr(torch, "jit", None)
_lock = threading.RLock()
_Module: Any = getattr(_jit, "ScriptModule", ())
_Function: Any = getattr(_jit, "ScriptFunction", None)
_is_tracing: Any = getattr(_jit, "is_tracing", None)
#: The type of TorchScript's own objects, if there is one.
SCRIPT_OBJECTS = (torch.ScriptObject,) if hasattr(torch, "ScriptObject") else ()
#: The functions that are false unless TorchScript is running the model.
SCRIPT_QUESTIONS = [getattr(_jit, name) for name in ("is_scripting", "is_tracing") if hasattr(_jit, name)]


def is_scripted(module: object) -> bool:
    return isinstance(module, _Module)


def tracing() -> bool:
    """Whether `torch.jit.trace` is running this code, as it does for the older exporter to ONNX."""
    return _is_tracing is not None and _is_tracing()


def _the_call_can_be_wrapped() -> bool:
    with watching_script_functions(lambda: None):
        return True


WATCHING_SCRIPTS = Feature(
    "fxguard cannot see calls of TorchScript functions, so it takes no shortcut that one could spoil",
    _the_call_can_be_wrapped,
)


@contextlib.contextmanager
def watching_script_functions(notice: Callable[[], None]) -> Iterator[None]:
    """Give notice of each call of a TorchScript function, in any thread. No mode and no profiler sees one.

    Where they cannot be watched, notice is given at once, since there may be one.
    """
    if not WATCHING_SCRIPTS.works:
        notice()
    if _Function is None or not WATCHING_SCRIPTS.works:
        yield
        return

    def call(*args: Any, **kwargs: Any) -> Any:
        notice()
        return stock(*args, **kwargs)

    with _lock:
        own, stock = vars(_Function)["__call__"], _Function.__call__
        _Function.__call__ = call
        try:
            yield
        finally:
            _Function.__call__ = own
