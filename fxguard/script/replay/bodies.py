"""Keep what is known of each module: its weights and modes, its kept results, and whether it may be replayed at all."""

from __future__ import annotations

import weakref
from functools import cached_property
from typing import Any

import torch
from torch import nn

from ...core import private
from ...core.code import Owner, owner_of_module
from .results import KeptResult
from .snapshots import Camera

_MOST_SETTINGS = 8  # a module that is given more different numbers or texts is steered by them
_MOST_KINDS = 512  # of call, for one module
_VALUES_FOR_EACH_CALL = 30  # a picture of more is taken only every so many calls


class Body:
    """One module with all that lies in it. It holds no reference to the module itself, which the script may drop.

    An *open* module runs its own Python at each call, and only its children may be replayed. So are all around it.
    """

    def __init__(self, module: nn.Module, children: list[Body]) -> None:
        self.module, self.name = weakref.ref(module), type(module).__name__
        self.is_torchs = owner_of_module(type(module).__module__) is Owner.TORCH and "forward" not in vars(module)
        self.is_a_wrapper = isinstance(private.uncompiled(module), nn.parallel.DistributedDataParallel)
        self.is_a_sync_norm = isinstance(module, nn.SyncBatchNorm)
        self.is_scripted, self.children = private.is_scripted(module), children
        # TorchScript keeps its tables in compiled code, so such a module counts as one layer with all its weights.
        self.attributes = {private.PARAMETERS: dict(module.named_parameters())} if self.is_scripted else vars(module)
        self.parents: weakref.WeakSet[Body] = weakref.WeakSet()
        for child in children:
            child.parents.add(self)
        self.is_open: bool = any(child.is_open for child in children)
        self.was_outermost = False
        self.results: dict[Any, KeptResult] = {}
        self.works: dict[Any, float] = {}  # of each kind of call that a watch has begun with
        self.training_steps: set[int] = set()  # the first in which it was computed for a backward
        self._settings: set[Any] = set()
        self._pictures: dict[Body, Any] = {}
        self._calls_to_next_picture = self._pictured_in_pass = 0

    @cached_property
    def members(self) -> list[Body]:
        """Itself and each body inside it."""
        return list(dict.fromkeys([self, *(member for child in self.children for member in child.members)]))

    @cached_property
    def weights(self) -> list[nn.Parameter]:
        tables = (member.attributes.get(private.PARAMETERS, {}) for member in self.members)
        return list(
            {id(weight): weight for table in tables for weight in table.values() if weight is not None}.values()
        )

    @cached_property
    def _tables(self) -> list[dict[str, Any]]:
        return [member.attributes for member in self.members]

    @cached_property
    def _scripts(self) -> list[Body]:
        return [member for member in self.members if member.is_scripted]

    @cached_property
    def _hooks(self) -> list[dict[int, Any]]:
        return [table[name] for table in self._tables for name in private.CALL_HOOKS if name in table]

    @cached_property
    def _member_tables(self) -> tuple[list[dict[str, Any]], int]:
        """The tables of children that are not empty, with their count of entries."""
        tables = [table[private.CHILDREN] for table in self._tables if table.get(private.CHILDREN)]
        return tables, sum(map(len, tables))

    @cached_property
    def _first_slot(self) -> tuple[Any, str]:
        tables = (table.get(private.PARAMETERS, {}) for table in self._tables)
        return next((table, name) for table in tables for name, weight in table.items() if weight is not None)

    @cached_property
    def _norms(self) -> list[dict[str, Any]]:
        return [table for table in self._tables if "num_batches_tracked" in table.get(private.BUFFERS, ())]

    @cached_property
    def sync_norms(self) -> list[dict[str, Any]]:
        """The attributes of each SyncBatchNorm in it."""
        return [member.attributes for member in self.members if member.is_a_sync_norm]

    def state(self) -> tuple[tuple[bool, ...], tuple[bool, ...], torch.dtype]:
        """Return the mode of each module, whether each weight trains, and the type of the first."""
        modes = tuple([table.get("training", False) for table in self._tables])
        if self._scripts:
            modes = (*[bool(getattr(script.module(), "training", False)) for script in self._scripts], *modes)
        return modes, tuple([weight.requires_grad for weight in self.weights]), self.weights[0].dtype

    def has_other_members(self) -> bool:
        """Whether layers or weights have come or gone without an assignment, as by `append` or by pruning."""
        tables, count = self._member_tables
        if sum(map(len, tables)) != count:
            return True
        return bool(self.weights) and self.has_other_weights() and not self._is_swapped()

    def has_other_weights(self) -> bool:
        table, name = self._first_slot
        return table.get(name) is not self.weights[0]

    def _is_swapped(self) -> bool:
        """Whether plain tensors stand in for its weights for now, as under `torch.func.functional_call`."""
        table, name = self._first_slot
        return type(table.get(name)) is torch.Tensor

    def has_hooks(self) -> bool:
        return any(self._hooks)

    def has_too_many_kinds(self) -> bool:
        """Whether its shapes follow the data so closely that few calls are like an earlier one."""
        return len(self.works) >= _MOST_KINDS or len(self.results) >= _MOST_KINDS

    def count_batch(self) -> None:
        """Advance the counters of its BatchNorms, as a computed call would."""
        counters = [table[private.BUFFERS]["num_batches_tracked"] for table in self._norms if table["training"]]
        if counters := [counter for counter in counters if counter is not None]:
            private.add_one(counters)

    def steady_settings(self, settings: list[Any]) -> Any:
        """Return the numbers and texts of a call as part of its key. If they keep changing, the module is opened."""
        if len(self._settings) <= _MOST_SETTINGS:
            self._settings.add(tuple(settings))
        if len(self._settings) <= _MOST_SETTINGS:
            return tuple(settings)
        self.open()
        return ()

    def open(self) -> None:
        if not self.is_open:
            self.is_open = True
            self.results.clear()
            for parent in list(self.parents):
                parent.open()

    def forget_members(self) -> None:
        for name, member in vars(Body).items():
            if isinstance(member, cached_property):
                vars(self).pop(name, None)
        for parent in list(self.parents):
            parent.forget_members()

    def look_for_changes(self, passes_begun: int) -> None:
        """Open each module whose Python state has changed from outside, as when a forward reads a global epoch."""
        self._calls_to_next_picture -= 1
        if self._calls_to_next_picture > 0 and self._pictured_in_pass == passes_begun:
            return
        camera = Camera()
        for member in self.members:
            if not member.is_torchs and not member.is_scripted and (module := member.module()) is not None:
                picture = camera.of_module(module)
                if self._pictures.setdefault(member, picture) != picture:
                    member.open()
        if any(map(private.has_gradient_hooks, self.weights)):
            self._open_owners_of_hooked_weights()
        self._calls_to_next_picture = (camera.size + len(self.weights)) // _VALUES_FOR_EACH_CALL * 8
        self._pictured_in_pass = passes_begun

    def _open_owners_of_hooked_weights(self) -> None:
        for member in self.members:
            own = member.attributes.get(private.PARAMETERS, {}).values()
            if any(weight is not None and private.has_gradient_hooks(weight) for weight in own):
                member.open()


class Bodies:
    def __init__(self) -> None:
        self.by_id: dict[int, Body] = {}
        self.weight_shapes: set[torch.Size] = set()

    def of(self, module: nn.Module) -> Body:
        body = self.by_id.get(id(module))
        if body is None:
            body = self.by_id[id(module)] = Body(module, self._children_of(module))
            weakref.finalize(module, self.by_id.pop, id(module), None).atexit = False
        return body

    def _children_of(self, module: nn.Module | None) -> list[Body]:
        return [] if module is None or private.is_scripted(module) else list(map(self.of, module.children()))

    def note_weights(self, body: Body) -> None:
        self.weight_shapes.update(weight.shape for weight in body.weights if not nn.parameter.is_lazy(weight))

    def note_assignment(self, module: nn.Module, name: str, old: Any, new: Any) -> bool:
        """Open a module whose attribute has been given another value. Returns whether it has."""
        body = self.by_id.get(id(module))
        is_equal = old is new or (type(old) is type(new) and isinstance(old, (int, float, str)) and old == new)
        if body is None or is_equal:
            return False
        body.open()
        if any(isinstance(value, (nn.Module, nn.Parameter)) for value in (old, new)):
            self.refresh(body)
        return True

    def refresh(self, body: Body) -> None:
        """Take in the present children and weights of each module in it. One whose children have changed is opened."""
        for member in body.members:
            module = member.module()
            children = self._children_of(module)
            if children != member.children:
                member.children = children
                member.open()
            for child in children:
                child.parents.add(member)
            member.forget_members()
