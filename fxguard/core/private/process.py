"""State of the whole process that torch has no public way to read, and that a check must put back."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader, dataloader

from .features import Feature

LOADER_ITERATOR: Any = getattr(dataloader, "_BaseDataLoaderIter", ())


def _swap_parametrization_cache(cache: dict[Any, Any]) -> dict[Any, Any]:
    outer, parametrize._cache = parametrize._cache, cache
    return outer


def _the_cache_can_be_swapped() -> bool:
    own: dict[Any, Any] = {}
    return _swap_parametrization_cache(_swap_parametrization_cache(own)) is own


def _waiting_for_cuda() -> tuple[Any, list[Any]]:
    """What holds the seeds that wait for CUDA to be initialised, and the other calls that do."""
    return torch.cuda._lazy_seed_tracker, torch.cuda._queued_calls


PARAMETRIZATION_CACHE = Feature(
    "fxguard cannot keep its runs out of the cache of parametrizations, so it runs no model that has one",
    _the_cache_can_be_swapped,
)
DEFAULT_DEVICE = Feature(
    "a default device that the model sets is not put back after a check", holder="torch:_GLOBAL_DEVICE_CONTEXT"
)
PRINT_OPTIONS = Feature(
    "print options that the model sets are not put back after a check", options="torch._tensor_str:PRINT_OPTS"
)
PENDING_CUDA_SEED = Feature(
    "a check initialises CUDA, to save the state of its generators",
    lambda: isinstance(_waiting_for_cuda()[0].get_calls(), list),
)


@contextlib.contextmanager
def own_parametrization_cache() -> Iterator[None]:
    """`parametrize.cached` goes by the id of a module, which a later copy may have too."""
    if PARAMETRIZATION_CACHE.fault:  # a model that could use it has been turned away
        yield
        return
    outer = _swap_parametrization_cache({})
    try:
        yield
    finally:
        _swap_parametrization_cache(outer)


def default_device_setting() -> torch.device | None:
    """What `torch.set_default_device` was last given. `torch.get_default_device` would initialise CUDA."""
    context = getattr(DEFAULT_DEVICE.names.holder, "device_context", None) if DEFAULT_DEVICE.works else None
    return None if context is None else context.device


def print_options() -> dict[str, Any]:
    """The arguments of `torch.set_printoptions` that give the present options."""
    return dict(vars(PRINT_OPTIONS.names.options)) if PRINT_OPTIONS.works else {}


@contextlib.contextmanager
def pending_cuda_seed_restored() -> Iterator[None]:
    """Until CUDA is initialised, its generators are only a seed that waits. Leave them as that seed would."""
    if PENDING_CUDA_SEED.fault:  # then there is no GPU, or CUDA would have been initialised
        yield
        return
    tracker, queued = _waiting_for_cuda()
    pending = dict(vars(tracker))
    states = [call for call in queued if "set_rng_state" in getattr(call[0], "__qualname__", "")]
    try:
        yield
    finally:
        vars(tracker).update(pending)
        if torch.cuda.is_initialized():
            with contextlib.suppress(RuntimeError):  # the context may be lost
                torch.cuda.seed_all()  # as a process that was given no seed starts
                for call, _ in (*states, *filter(None, tracker.get_calls())):
                    call()


def may_have_compiled() -> bool:
    """Whether `torch.compile` may have been used in this process. Asking the compiler would take seconds."""
    return any(name in sys.modules for name in ("torch._dynamo", "torch._inductor"))


def state_without_workers(loader: DataLoader[Any]) -> dict[str, Any]:
    """The attributes of a loader like this one that reads in its own process."""
    return {**vars(loader), "num_workers": 0, "timeout": 0, "_iterator": None}


@contextlib.contextmanager
def as_first_worker(dataset: Any, workers: int) -> Iterator[None]:
    """Give `get_worker_info` an answer. That holds for every thread, so it is for a process of fxguard's own."""
    space = torch.utils.data.get_worker_info.__globals__
    outer = space.get("_worker_info")
    space["_worker_info"] = SimpleNamespace(id=0, num_workers=workers, seed=0, dataset=dataset, rng=None)
    try:
        yield
    finally:
        space["_worker_info"] = outer
