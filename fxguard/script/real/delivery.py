"""Know a model again in another process, and give it the repairs that were verified on it."""

from __future__ import annotations

import functools
import hashlib
import pickle
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ...core import private
from ...core.code import Owner, owner_of_module
from ...errors import PatchError
from ...repair import united
from ..inside import stack
from .parcel import ModelIdentity, ModelRepairs

#: Such as a rate of dropout, which a search may draw anew for each run, and on which no repair rests.
_FRACTION = re.compile(r"\d*\.\d+(e-?\d+)?|\d+e-\d+")


def identity_of(model: nn.Module) -> ModelIdentity:
    """Devices, types and values are no part of it, since the dry run's may differ from the real job's."""
    layers = [(path, *_description(module)) for path, module in model.named_modules()]
    digest = hashlib.sha256(repr(layers).encode()).hexdigest()
    return ModelIdentity(type(model).__name__, digest, stack.users_line(sys._getframe()))


def _description(module: nn.Module) -> tuple[Any, ...]:
    kind = type(module)
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    shapes = [(name, None if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)) for name, tensor in tensors]
    is_torchs = owner_of_module(kind.__module__) is Owner.TORCH and not private.is_scripted(module)
    sources = [_source_digest(base.__module__) for base in kind.__mro__]
    return kind.__qualname__, shapes, _FRACTION.sub("", module.extra_repr()) if is_torchs else "", sources


@functools.cache
def _source_digest(module: str) -> str:
    """Return the digest of a module's file if that is the user's, who may edit it at any time."""
    file = getattr(sys.modules.get(module), "__file__", None)
    if file is None or owner_of_module(module) is not Owner.USER or not Path(file).is_file():
        return ""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest()


def deliver(model: nn.Module, identity: ModelIdentity, parcels: Sequence[ModelRepairs]) -> bool:
    """Repair the model in place, if any of these are for it. Returns whether some are.

    Raises PatchError if its code is not what they were made for.
    """
    plans = [pickle.loads(parcel.plan) for parcel in parcels if parcel.model.digest == identity.digest]
    if not plans:
        return False
    from ...emit.emit import emit_in_place
    from ...emit.plan import installed

    present = {(site, type(repair)) for site, repair in installed(model)}  # as in a copy of a repaired model
    wanted = united(plans)
    paths = dict(model.named_modules(remove_duplicate=False))
    if absent := [site.module for site, _ in wanted if site.module not in paths]:
        raise PatchError(f"it has no layer {absent[0]}")
    if missing := [entry for key, entry in wanted.items() if key not in present]:
        with torch.inference_mode(False):  # a repair's state must serve in training too
            emit_in_place(model, missing)
    return True
