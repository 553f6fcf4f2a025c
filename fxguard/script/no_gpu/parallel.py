"""Have torch's parallel wrappers take the numbers of GPUs that are not there."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

from .machine import AbsentGpus

Function = Callable[..., Any]


def patches(gpus: AbsentGpus) -> dict[str, Function]:
    """Return each patch by its place."""
    if not gpus.are_absent:
        return {}
    return {
        "torch.nn.parallel:DistributedDataParallel.__init__": functools.partial(_wrapping_for_ranks, gpus),
        "torch.nn:DataParallel.__init__": functools.partial(_wrapping_for_replicas, gpus),
        "torch.distributed:barrier": _without_devices,
    }


def _wrapping_for_ranks(gpus: AbsentGpus, original: Function) -> Function:
    @functools.wraps(original)
    def wrap(*args: Any, **kwargs: Any) -> None:
        bound = inspect.signature(original).bind(*args, **kwargs)
        devices = bound.arguments.get("device_ids")
        if devices and len(devices) == 1 and not str(devices[0]).startswith("cpu"):
            gpus.note_use()
            bound.arguments.update(device_ids=None, output_device=None)
        original(*bound.args, **bound.kwargs)

    return wrap


def _wrapping_for_replicas(gpus: AbsentGpus, original: Function) -> Function:
    """The replicas of DataParallel run in turn, each on its own chunk of the batch."""

    @functools.wraps(original)
    def wrap(wrapper: Any, module: Any, device_ids: Any = None, output_device: Any = None, dim: int = 0) -> None:
        original(wrapper, module, device_ids, output_device, dim)
        replicas = len(device_ids) if device_ids else gpus.count or 0
        gpus.account.has_counted_gpus |= not device_ids
        if replicas > 1:
            from ...steps.replicas import is_stock, run_in_turn

            gpus.note_use()
            if is_stock(wrapper):
                vars(wrapper).update(device_ids=list(range(replicas)), output_device=0, dim=dim)
                run_in_turn(wrapper)
            else:
                gpus.account.note(f"{type(wrapper).__name__} ran as on one GPU.")

    return wrap


def _without_devices(original: Function) -> Function:
    @functools.wraps(original)
    def barrier(*args: Any, device_ids: Any = None, **kwargs: Any) -> Any:
        return original(*args[:2], **kwargs)

    return barrier
