"""Run a model without leaving a trace on it or on the process."""

from __future__ import annotations

import contextlib
import random
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from ..core import private, tree
from . import machine, settings
from .asserts import AssertGuard
from .copier import Copier
from .replicas import spans_replicas
from .weights import Weights, is_plain

# Generators, warning filters and torch's settings belong to the whole process, so calls in threads take turns.
_turn = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """For a whole call of fxguard: put back the generators and torch's settings, whatever the model does to them."""
    with (
        _turn,
        settings.generators_restored(),
        settings.restored(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),  # so that backward can be watched on CUDA too
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


@contextlib.contextmanager
def running(copier: Copier) -> Iterator[None]:
    """For one run of what `copier` has copied. Nothing that the run changes reaches the caller, or the next run."""
    try:
        with settings.restored(), _eagerly(), private.own_parametrization_cache(), copier.names.rebound():
            yield
    finally:
        copier.release()
        torch.clear_autocast_cache()  # it would keep this run's weights until the caller's autocast ends


def _eagerly() -> contextlib.AbstractContextManager[Any]:
    """A compiled submodule would hide its calls and its writes, and its kernels cannot take fake tensors."""
    may_be_compiled = "torch._dynamo" in sys.modules  # importing it takes seconds
    return torch.compiler.set_stance("force_eager") if may_be_compiled else contextlib.nullcontext()


@contextlib.contextmanager
def running_for_real(copier: Copier, weights: Weights, gpu: torch.device | None) -> Iterator[None]:
    # A model whose own weights are on the CPU may use a GPU too.
    asserts = AssertGuard() if gpu or torch.cuda.is_initialized() else contextlib.nullcontext()
    with running(copier), asserts, weights.guarded(), machine.watching(gpu):
        yield


def running_alone(kernel: Any, gpu: torch.device | None) -> contextlib.AbstractContextManager[None]:
    """For a kernel that is called outside the model, on arguments of fxguard's own."""
    weights = Weights(set())
    copier = Copier(weights.substitute)
    copier.copy(getattr(kernel, "__func__", kernel))  # for the names that its code reaches
    return running_for_real(copier, weights, gpu)


class Reach(NamedTuple):
    """What a run of a model can get at."""

    shared: list[str]  # names the objects with state that cannot be copied
    exposed: set[int]  # the storages that must not be lent


def reach(roots: dict[str, Any]) -> Reach:
    storages = set()

    def note(tensor: torch.Tensor) -> torch.Tensor:
        if is_plain(tensor):
            storages.add(private.storage_id(tensor))
        return tensor

    copier = Copier(note)
    for name, root in roots.items():
        copier.named(root, name)
    uses_threads = copier.names.uses_threads  # whose writes no guard would see
    copier.release()
    return Reach(copier.shared, storages if uses_threads else set())


def python_draws() -> Any:
    """Changes when Python's or numpy's generator is used."""
    return random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]


def set_mode(model: nn.Module, training: bool, shares_statistics: bool) -> None:
    """The mode that a model is in is left as it stands, so that frozen layers stay frozen."""
    if model.training != training:
        model.train(training)
    for module in model.modules() if shares_statistics else ():
        if spans_replicas(module):  # one replica's rows cannot fail it
            module.training = False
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
        private.run_backward(live, weights)


def cotangent(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    values = torch.arange(count, device=tensor.device, dtype=torch.float32).cos_().div_(max(count, 1) ** 0.5)
    return values.to(tensor.dtype).view(tensor.shape)
