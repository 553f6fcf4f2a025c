"""In a process of the real job: wait for the models that have repairs, and change nothing else.

Only the classes of those models get a `__call__` of their own. It looks at each instance once.
"""

from __future__ import annotations

import atexit
import functools
import multiprocessing
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ...confine.after_import import when_imported
from ...core import private
from ...errors import PatchError
from .delivery import deliver, identity_of
from .parcel import ModelIdentity, ModelRepairs


class ModelWatch:
    def __init__(self, parcels: Sequence[ModelRepairs]) -> None:
        self.parcels = parcels
        self._names = {parcel.model.name for parcel in parcels}
        self._awaited = {parcel.model.digest: parcel for parcel in parcels}
        self._classes: set[type] = set()  # that have been given a `__call__`
        self._uncalled: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # by id
        self._ranks: set[int | None] = set()  # that this process had when it made a module

    def start(self) -> None:
        """Call it before the script has made its models."""
        for method in ("__init__", "__setstate__"):
            self._notice_instances(method)
        when_imported({private.COMPILERS_CALLBACKS: lambda: private.before_each_compilation(self._repair_uncalled)})
        atexit.register(self._tell_of_the_awaited)

    def _notice_instances(self, method: str) -> None:
        original = getattr(nn.Module, method)

        @functools.wraps(original)
        def notice(module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
            original(module, *args, **kwargs)
            if not torch.compiler.is_compiling():
                self._notice(module)

        setattr(nn.Module, method, notice)

    def _notice(self, module: nn.Module) -> None:
        self._ranks.add(dist.get_rank() if dist.is_available() and dist.is_initialized() else None)
        if type(module).__name__ in self._names:
            self._uncalled[id(module)] = module
            if type(module) not in self._classes:
                self._watch(type(module))

    def _watch(self, kind: Any) -> None:
        self._classes.add(kind)
        own = vars(kind).get("__call__")

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling() and id(module) in self._uncalled:
                self._at_first_call(module)
            if own is not None:
                return own(module, *args, **kwargs)
            return super(kind, module).__call__(*args, **kwargs)  # type: ignore[misc]

        kind.__call__ = call

    def _at_first_call(self, model: nn.Module) -> None:
        if private.is_redirected(vars(model).get("forward")):  # the dry run has met it at the call inside that
            return
        self._uncalled.pop(id(model), None)
        identity = identity_of(model)
        reason = self._repair(model, identity)
        for digest, parcel in list(self._awaited.items()):
            if reason and (parcel.model.name, parcel.model.line) == (identity.name, identity.line):
                del self._awaited[digest]
                _say(f"the {identity.name} at {identity.line} is not the model that the dry run met ({reason})")

    def _repair_uncalled(self) -> None:
        """A model must not change while the compiler traces it, so each that has repairs gets them before."""
        for model in list(self._uncalled.values()):
            if not self._repair(model, identity_of(model)):
                del self._uncalled[id(model)]

    def _repair(self, model: nn.Module, identity: ModelIdentity) -> str:
        """Return why the model gets no repairs, or nothing."""
        try:
            if not deliver(model, identity, self.parcels):
                return "its layers, their shapes or their source differ"
        except PatchError as error:
            return str(error)
        self._awaited.pop(identity.digest, None)
        return ""

    def _tell_of_the_awaited(self) -> None:
        """A launcher, a loader's worker and another script of the same job are not meant to call the model."""
        if multiprocessing.current_process().daemon:
            return
        for parcel in self._awaited.values():
            if parcel.rank in self._ranks and parcel.script == os.path.basename(sys.argv[0]):
                _say(f"this job has not called the {parcel.model.name} that the dry run met at {parcel.model.line}")


def _say(text: str) -> None:
    """To the real standard error, which no filter of warnings silences."""
    os.write(2, f"fxguard: {text}, so it runs without that model's repairs\n".encode(errors="backslashreplace"))
