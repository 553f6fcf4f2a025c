"""Run a model without leaving a trace on it or on the process."""

from __future__ import annotations

import contextlib
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from .. import private, tree
from ..emit.clone import clone
from ..inputs import Inputs


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Put back the random number generators and torch's global settings, whatever the model does to them."""
    backends: Any = torch.backends
    flags = [(backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")]
    saved = [getattr(owner, name) for owner, name in flags]
    python, numpy, dtype, threads = (
        random.getstate(),
        np.random.get_state(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
    )
    devices = range(torch.cuda.device_count()) if torch.cuda.is_available() else ()
    try:
        with (
            torch.random.fork_rng(devices=devices),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autograd.set_multithreading_enabled(False),  # so that backward can be watched on CUDA too
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_default_dtype(dtype)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        for (owner, name), value in zip(flags, saved, strict=True):
            if getattr(owner, name) != value:
                setattr(owner, name, value)


def seed(device: torch.device, value: int = 0) -> None:
    """Give runs the same random numbers. Call it inside `isolated`."""
    torch.default_generator.manual_seed(value)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(value)
    random.seed(value)
    np.random.seed(value)


def python_draws() -> Any:
    """Changes when Python's or numpy's generator is used."""
    return random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]


def on_device(device: torch.device) -> Callable[[torch.Tensor], torch.Tensor]:
    """A `substitute` for `clone` that gives tensors their own gradients and keeps writes from the originals."""

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        if nn.parameter.is_lazy(tensor):
            lazy: Any = type(tensor)
            return lazy(requires_grad=tensor.requires_grad, device=device, dtype=tensor.dtype)
        same_place = tensor.device.type == device.type and device.index in (None, tensor.device.index)
        data = private.copy_on_write(tensor) if same_place else tensor.detach().to(device)
        result = nn.Parameter(data, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else data
        vars(result).update(vars(tensor))
        return result

    return substitute


def inputs_on(device: torch.device, inputs: Inputs) -> Inputs:
    return tree.map_tensors(lambda tensor: tensor.to(device), inputs)


@contextlib.contextmanager
def sandbox(model: nn.Module, substitute: Callable[[torch.Tensor], torch.Tensor]) -> Iterator[nn.Module]:
    copy = clone(model, substitute)
    modules = list(copy.modules())
    try:
        yield copy
    finally:  # free the gradients now: cycles would keep them until the next collection
        for module in modules:
            for parameter in module.parameters(recurse=False):
                parameter.grad = None


def set_mode(model: nn.Module, training: bool) -> None:
    """The mode that a model is in is left as it stands, so that frozen layers stay frozen."""
    if model.training != training:
        model.train(training)
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        for module in model.modules():
            # Its statistics span the ranks, so one row is fine, and a collective here would wait for them in vain.
            if isinstance(module, nn.SyncBatchNorm) and torch.distributed.get_world_size(module.process_group) > 1:
                module.training = False


def backward(output: Any) -> None:
    """Backward from every output, with uneven weights so that gradients through a normalisation do not cancel."""
    live = [t for t in tree.tensors(output) if t.requires_grad and t.layout == torch.strided and not t.is_nested]
    weights = [cotangent(t) for t in live]
    if live:
        torch.autograd.backward(live, weights)


def cotangent(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    values = torch.arange(count, device=tensor.device, dtype=torch.float32).cos_().div_(max(count, 1) ** 0.5)
    return values.to(tensor.dtype).view(tensor.shape)
