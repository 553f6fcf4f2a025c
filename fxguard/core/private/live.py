"""What a dry run needs in order to watch a script's own calls, and to skip their arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .features import Feature

#: The method by which a GradScaler unscales and checks each gradient.
UNSCALING = "_unscale_grads_"
#: The function that reads the arguments of `Module.to`, and the class behind `with torch.device(...)`.
PARSING_A_MOVE = getattr(torch._C._nn, "_parse_to", None)
DEVICE_CONTEXT = "torch.utils._device:DeviceContext"
#: What a loader's worker runs.
LOADER_WORKER = "torch.utils.data._utils.worker:_worker_loop"

REPLAYING = Feature(
    "fxguard cannot watch a script's calls, so it makes no dry run",
    count="torch._C:_len_torch_function_stack",
    at="torch._C:_get_function_stack_at",
    transforms="torch._C:_are_functorch_transforms_active",
    autocast="torch._C:_is_any_autocast_enabled",
    add="torch:_foreach_add_",
    norm="torch:_foreach_norm",
)


def is_innermost_mode(mode: TorchFunctionMode) -> bool:
    count = REPLAYING.names.count()
    return bool(count) and REPLAYING.names.at(count - 1) is mode


def is_transformed() -> bool:
    """Whether `vmap` or another transform of `torch.func` is running this code."""
    return REPLAYING.names.transforms()


def is_autocasting() -> bool:
    return REPLAYING.names.autocast()


def add_one(counters: list[torch.Tensor]) -> None:
    """torch would make a tensor of a plain 1 for each counter, which takes longer than the sum."""
    if counters[0].is_cpu:
        REPLAYING.names.add(counters, _one(counters[0].dtype), alpha=1)
    else:
        REPLAYING.names.add(counters, 1)


@functools.cache
def _one(dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.ones((), dtype=dtype, device="cpu")


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return REPLAYING.names.norm(tensors)


def has_gradient_hooks(weight: nn.Parameter) -> bool:
    return bool(weight._backward_hooks or getattr(weight, "_post_accumulate_grad_hooks", None))


def function_named(function: Callable[..., Any]) -> str:
    """Return the plain name of what a function mode is shown: "add_" for `_foreach_add_`, and "mul" for `__rmul__`."""
    name = getattr(function, "__name__", "").removeprefix("_foreach_")
    if not (name.startswith("__") and name.endswith("__")):
        return name
    name = name.strip("_")
    operators = ("add", "sub", "mul", "truediv", "div", "pow", "matmul", "floordiv", "mod", "and", "or")
    if name[1:] in operators and name[0] in "ri":
        return name[1:] + ("_" if name[0] == "i" else "")
    return name
