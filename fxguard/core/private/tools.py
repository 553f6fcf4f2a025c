"""What a repair asks while a model runs: which of torch's tools is running it. Dynamo has to trace all this."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from .features import Feature

_tracker = ModuleTracker()
# Before 2.14, Dynamo may take `is_exporting()` to be true under `torch.compile` too. 2.6 has no such function.
_ANSWERS_RIGHTLY = hasattr(torch.compiler, "is_exporting") and torch.__version__ >= "2.14.0.dev0"

KNOWING_BACKWARD = Feature(
    "a BatchNorm repair inside an activation checkpoint counts a single value again when it is recomputed",
    lambda: isinstance(_tracker.is_bw, bool),
)
LEAVING_TRANSFORMS = Feature(
    'a BatchNorm repair runs under torch.func only if batch-norm.gradient is "pass" or "stop"',
    outside="torch._C:_DisableFuncTorch",
)


def in_backward() -> bool:
    """Whether autograd's engine is running this code, as it does when a checkpoint is recomputed."""
    return not torch.compiler.is_compiling() and KNOWING_BACKWARD.works and _tracker.is_bw


def exporting() -> bool:
    """Whether `torch.export` is running this code."""
    if not torch.compiler.is_compiling():
        return False
    if _ANSWERS_RIGHTLY:
        return torch.compiler.is_exporting()
    if getattr(torch.compiler, "_is_exporting_flag", False):
        return True
    # Up to 2.7 at least, no flag is set while Dynamo traces for a strict export.
    exporter = getattr(torch.export, "_trace", None)  # it is imported by the first export
    return getattr(exporter, "_EXPORT_FLAGS", None) is not None


def follows_data(length: Any) -> bool:
    """Whether this is a length that a compiler or an exporter cannot compare with zero, since a mask decides it."""
    if not torch.compiler.is_compiling():
        return False
    shapes = torch.fx.experimental.symbolic_shapes
    if hasattr(shapes, "guard_or_false"):
        return not shapes.guard_or_false(length == 0) and not shapes.guard_or_false(length != 0)
    # Before 2.8, Dynamo has no way to be asked.
    return not torch.compiler.is_dynamo_compiling() and bool(shapes.free_unbacked_symbols(length))


def outside_transforms() -> Any:
    """A context that allows a write to a tensor which `torch.func.grad` or `vmap` was not given."""
    if torch.compiler.is_compiling() or not LEAVING_TRANSFORMS.works:
        return contextlib.nullcontext()
    return LEAVING_TRANSFORMS.names.outside()


#: The module that holds the compiler's callbacks.
COMPILERS_CALLBACKS = "torch._dynamo.callback"


def before_each_compilation(function: Callable[[], None]) -> None:
    """Call it once `COMPILERS_CALLBACKS` is imported."""
    sys.modules[COMPILERS_CALLBACKS].callback_handler.register_start_callback(lambda *_: function())


def uncompiled(model: nn.Module) -> nn.Module:
    """The module inside the result of `torch.compile`, or `model` itself."""
    return next(model.children(), model) if type(model).__name__ == "OptimizedModule" else model
