"""Compute one module call under watch: count its work, keep its results, and find the modules that leave a trace.

A module leaves a trace if it changes Python state, writes to a buffer or an input, draws from Python's or numpy's
generator, reads a tensor's values, or makes a shape that follows them. Replaying it would lose that, so it is opened.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ...core import private, tree
from . import snapshots, work
from .bodies import Body
from .extremes import ExtremeValues
from .kept import is_all_floats_and_atoms
from .results import KeptResult
from .signature import Signature

_READING_VALUES = frozenset({
    "item", "tolist", "numpy", "array", "bool", "int", "float", "index", "contains", "format", "repr", "equal",
    "allclose", "is_nonzero",
})  # fmt: skip
_CASTS = (torch.Tensor.bool, torch.Tensor.int, torch.Tensor.float)  # named like `__bool__` and the others
_SHAPED_BY_VALUES = frozenset({
    "nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount", "_pack_padded_sequence",
    "_pad_packed_sequence", "masked_scatter", "masked_scatter_",
})  # fmt: skip
_LOOKUPS = {"embedding": (1, 0), "embedding_bag": (1, 0), "cross_entropy": (0, 1), "nll_loss": (0, 1)}  # input and axis


@dataclass
class ModuleCall:
    """A call that is under way."""

    body: Body
    signature: Signature
    work: float = 0.0
    sync_norms: int = 0
    inner: list[tuple[Body, Any, KeptResult]] = field(default_factory=list)  # kept only if this one is not replayed


class CallWatch:
    """For one outermost computed call. It is shown each module call and each torch call inside that."""

    def __init__(
        self, extremes: ExtremeValues, keep: Callable[[Any, ModuleCall, bool], KeptResult], root: Body
    ) -> None:
        """`keep` is given a result, its call and whether that is the outermost."""
        self.extremes, self.keep = extremes, keep
        self.calls: list[ModuleCall] = []
        self.work = 0.0
        self._state = _storages_of_state(root)

    @contextlib.contextmanager
    def module_call(self, body: Body, module: nn.Module, signature: Signature, arguments: Any) -> Iterator[ModuleCall]:
        """Enter and leave it with the switch off."""
        if self.calls and body not in self.calls[-1].body.members:  # its modes and weights are not in its caller's key
            self.trace()
        before = _picture(body, module, arguments)
        self.calls.append(ModuleCall(body, signature))
        try:
            yield self.calls[-1]
            if _picture(body, module, arguments) != before:
                self.trace()
        finally:
            call = self.calls.pop()
            if self.calls:
                self.calls[-1].work += call.work

    def settle(self, call: ModuleCall, key: Any, result: Any) -> None:
        """Keep the result of the largest modules that may be replayed."""
        body, kept = call.body, call.inner
        given = {id(tensor) for tensor in call.signature.tensors}
        is_made_up = is_all_floats_and_atoms(result) and given.isdisjoint(map(id, tree.tensors(result)))
        if body.weights and not body.is_open and call.signature.is_whole and is_made_up and not body.has_hooks():
            kept = [(body, key, self.keep(result, call, not self.calls))]
        if self.calls:
            self.calls[-1].inner += kept
            return
        for inner, inner_key, inner_result in kept:
            if not inner.is_open and not inner.has_too_many_kinds():
                inner.results[inner_key] = inner_result

    def trace(self) -> None:
        """Open every module that is running."""
        for call in self.calls:
            call.body.open()

    def torch_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name, inputs = private.function_named(function), tree.tensors((args, kwargs))
        cost = work.of_call(name, inputs, tree.tensors(result))
        self.work += cost
        self.calls[-1].work += cost
        note_table(self.extremes, name, inputs)
        if self.calls[-1].body.is_torchs:  # what torch's own layers read and write is known to do no harm
            return
        if _follows_values(function, name, args, kwargs, inputs) or self._writes_outside(name, args, kwargs):
            self.trace()

    def _writes_outside(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        is_in_place = name in ("setitem", "set") or (name.endswith("_") and name != "requires_grad_")
        written = tree.tensors(args[0] if is_in_place and args else kwargs.get("out"))
        counter = self.calls[-1].body.attributes.get(private.BUFFERS, {}).get("num_batches_tracked")
        given = {private.storage_id(tensor) for tensor in self.calls[-1].signature.tensors if tensor.grad_fn is None}
        storages = {private.storage_id(tensor) for tensor in written if tensor is not counter}
        return bool(storages & self._state or storages & given)


def note_table(extremes: ExtremeValues, name: str, inputs: list[torch.Tensor]) -> None:
    """If the call looks whole numbers up in a table, have the table's length count as a mark among values."""
    if name in _LOOKUPS and len(inputs) > 1:
        position, axis = _LOOKUPS[name]
        shape = inputs[position].shape
        extremes.note_table(shape[min(axis, len(shape) - 1)] if shape else 0)
    elif name in ("getitem", "gather", "index_select", "scatter", "scatter_") and len(inputs) > 1:
        for length in inputs[0].shape:
            extremes.note_table(length)


def _follows_values(function: Any, name: str, args: Any, kwargs: Any, inputs: list[torch.Tensor]) -> bool:
    if (name in _READING_VALUES and function not in _CASTS) or name in _SHAPED_BY_VALUES:
        return True
    if name == "getitem":
        has_tensor_bound = any(isinstance(end, torch.Tensor) for end in _ends_of_slices(args[1]))
        return has_tensor_bound or any(index.dtype is torch.bool for index in inputs[1:])
    if name == "where":
        return len(args) + len(kwargs) == 1
    if name == "one_hot":
        return kwargs.get("num_classes", args[1] if len(args) > 1 else -1) == -1
    if name in ("repeat_interleave", "tensor_split"):
        return len(inputs) > 1
    if name in ("arange", "zeros", "ones", "empty", "linspace"):
        return bool(inputs)
    return private.is_foreign_operator(function) and "nms" in str(function)


def _ends_of_slices(index: Any) -> list[Any]:
    parts = index if isinstance(index, tuple) else (index,)
    return [end for part in parts if isinstance(part, slice) for end in (part.start, part.stop)]


def _picture(body: Body, module: nn.Module, arguments: Any) -> Any:
    if body.is_torchs or body.is_scripted or body.is_open:
        return None
    camera = snapshots.Camera()
    return camera.of_module(module), camera.of(arguments, depth=4), snapshots.of_generators()


def _storages_of_state(root: Body) -> set[int]:
    tables = [member.attributes for member in root.members]
    tables += [table.get(name, {}) for table in tables for name in (private.PARAMETERS, private.BUFFERS)]
    values = [value for table in tables for value in table.values()]
    tensors = [value for value in values if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)]
    return {private.storage_id(tensor) for tensor in tensors} - {0}
