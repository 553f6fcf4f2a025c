"""Look at a tensor's memory and at its count of writes, without the model's watchers taking that for a call."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

import torch
from torch import nn

from .features import Feature

_made_up_versions = itertools.count()


def _writes_are_counted() -> bool:
    with torch.inference_mode(False), LOOKING_AT_TENSORS.names.unseen():
        tensor = torch.zeros(2, device="cpu")
        before = version(tensor)
        is_steady = version(tensor) == before
        tensor[0].add_(1)
        return is_steady and version(tensor) != before


LOOKING_AT_TENSORS = Feature(
    "fxguard cannot watch a model's tensors, so it runs no model",
    _writes_are_counted,
    unseen="torch._C:DisableTorchFunction",
)


def version(tensor: torch.Tensor) -> int:
    """A number that changes when the tensor is written to. On a torch that keeps none, it changes at each call."""
    try:
        return tensor._version
    except AttributeError:
        return next(_made_up_versions)


def unseen() -> contextlib.AbstractContextManager[Any]:
    """A context in which function modes and tensor subclasses are shown no call."""
    return LOOKING_AT_TENSORS.names.unseen()


def unwatched(tensor: torch.Tensor) -> contextlib.AbstractContextManager[Any]:
    """For fxguard's own look at a tensor, which function modes would make ten times as slow. A subclass has its say."""
    is_stock = type(tensor) in (torch.Tensor, nn.Parameter)
    return LOOKING_AT_TENSORS.names.unseen() if is_stock else contextlib.nullcontext()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    with unseen():
        return tensor.untyped_storage()


def has_storage(tensor: torch.Tensor) -> bool:
    """False inside `vmap` and the other transforms of `torch.func`."""
    try:
        storage_of(tensor)
    except NotImplementedError:
        return False
    return True


def storage_id(tensor: torch.Tensor) -> int:
    """A number that tensors with the same memory share, for as long as that lives. 0 if the tensor has none."""
    try:
        return id(storage_of(tensor))  # torch keeps one Python object for each storage
    except NotImplementedError:
        return 0
