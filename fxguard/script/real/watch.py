"""In a process of the real job: wait for the models that have repairs, and change nothing else.

Only the classes of those models get a `__call__` of their own. It looks at each instance once.
"""

from __future__ import annotations

import atexit
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...core import private
from ...errors import PatchError
from .delivery import deliver, identity_of
from .parcel import ModelRepairs


class ModelWatch:
    def __init__(self, parcels: Sequence[ModelRepairs]) -> None:
        self.parcels = parcels
        self._awaited = {parcel.model.digest: parcel for parcel in parcels}
        self._seen: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id
        self._classes: set[type] = set()  # that have been given a `__call__`
        self._rank: int | None = None  # known once this process has called a model

    def start(self) -> None:
        """Call it before the script has made its models."""
        for method in ("__init__", "__setstate__"):
            self._notice_instances(method)
        self._first_call = nn.modules.module.register_module_forward_pre_hook(self._note_rank)
        atexit.register(self._tell_of_the_awaited)

    def _notice_instances(self, method: str) -> None:
        original, names = getattr(nn.Module, method), {parcel.model.name for parcel in self.parcels}

        def notice(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            if type(module).__name__ in names and type(module) not in self._classes:
                self._watch(type(module))

        setattr(nn.Module, method, notice)

    def _watch(self, kind: Any) -> None:
        self._classes.add(kind)
        own = vars(kind).get("__call__")

        @private.run_while_tracing
        def meet(module: nn.Module) -> None:
            if id(module) not in self._seen and type(module) is kind:
                self._meet(module)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            meet(module)
            if own is not None:
                return own(module, *args, **kwargs)
            return super(kind, module).__call__(*args, **kwargs)  # type: ignore[misc]

        kind.__call__ = call

    def _meet(self, model: nn.Module) -> None:
        if private.is_replica(model) or private.is_redirected(vars(model).get("forward")):
            return
        self._seen[id(model)] = model
        identity = identity_of(model)
        try:
            if deliver(model, identity, self.parcels):
                self._awaited.pop(identity.digest, None)
                return
            reason = "its layers, their shapes or their source differ"
        except PatchError as error:
            reason = str(error)
        for digest, parcel in list(self._awaited.items()):
            if (parcel.model.name, parcel.model.line) == (identity.name, identity.line):
                del self._awaited[digest]
                _say(f"the {identity.name} at {identity.line} is not the model that the dry run met ({reason})")

    def _note_rank(self, module: nn.Module, _: Any) -> None:
        """A launcher calls no model, and a loader's worker only transforms that have no weights."""
        if not torch.compiler.is_compiling() and next(module.parameters(), None) is not None:
            self._rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
            self._first_call.remove()

    def _tell_of_the_awaited(self) -> None:
        for parcel in self._awaited.values():
            if parcel.rank == self._rank:
                _say(f"this job has not called the {parcel.model.name} that the dry run met at {parcel.model.line}")


def _say(text: str) -> None:
    """To the real standard error, which no filter of warnings silences."""
    os.write(2, f"fxguard: {text}, so it runs without that model's repairs\n".encode(errors="backslashreplace"))
