"""Keep a batch or a call's result, so that one like it can be handed out again and again at almost no cost."""

from __future__ import annotations

import copy
import math
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ...core import private, tree
from ...core.policy import MIB

#: A tensor up to this is copied for each use. A larger one is lent, and made anew if the borrower writes to it.
SMALL = 2**14  # elements
_MOST_LENT_BYTES = 128 * MIB  # besides what the last steps have used
_LEAF_BYTES = 100  # for a Python object
_ATOMS = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device, np.generic)
Builder = Callable[[Iterator[torch.Tensor]], Any]


class Lender:
    """Bounds the memory of the large tensors that are ready to be lent."""

    def __init__(self) -> None:
        self.ready: weakref.WeakKeyDictionary[KeptTensor, int] = weakref.WeakKeyDictionary()  # with their storages
        self.storages: set[int] = set()
        self.now = 0  # a count of steps
        self._bytes = 0

    def add(self, kept: KeptTensor, whole: torch.Tensor) -> None:
        self.ready[kept] = private.storage_id(whole)
        self.storages.add(self.ready[kept])
        self._bytes += whole.nbytes
        if self._bytes > _MOST_LENT_BYTES:
            self.release(unless_used_since=self.now - 1)

    def release(self, unless_used_since: float = math.inf) -> None:
        for kept in [kept for kept in self.ready if kept.last_use < unless_used_since]:
            kept.whole = kept.lent = None
            del self.ready[kept]
        self.storages = set(self.ready.values())
        self._bytes = sum(kept.whole.nbytes for kept in self.ready if kept.whole is not None)


class KeptTensor:
    """Keeps a tensor's first values, up to `most`. The rest of what it hands out repeats those."""

    def __init__(self, tensor: torch.Tensor, most: float, lender: Lender) -> None:
        self.shape, self.lender = tensor.shape, lender
        self.whole: torch.Tensor | None = None
        self.lent: torch.Tensor | None = None  # shares the count of writes with what was last handed out
        self.last_use = 0
        with torch.inference_mode(False):
            values = tensor.detach()
            if values.numel() > most:
                row = values.shape[-1]  # whole rows, so that each still sums to one if it did
                values = values.reshape(-1)[: max(int(most) // row, 1) * row]
            self.values = values.clone()
        self.is_small = tensor.numel() <= min(most, SMALL)

    def fresh(self) -> torch.Tensor:
        if self.is_small:
            return self.values.clone()
        self.last_use = self.lender.now
        if self.whole is None or (self.lent is not None and private.version(self.lent)):
            self.whole = self._repeated()
            self.lender.add(self, self.whole)
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):  # there, a tensor would count no writes
                return self._lend(self.whole)
        return self._lend(self.whole)

    def _lend(self, whole: torch.Tensor) -> torch.Tensor:
        self.lent = whole.data  # with a count of its own
        return self.lent.detach()

    def _repeated(self) -> torch.Tensor:
        with torch.inference_mode(False):
            if self.values.shape == self.shape:
                return self.values.clone()
            count = self.shape.numel()
            return self.values.repeat(math.ceil(count / len(self.values)))[:count].view(self.shape).data


class KeptTree:
    """Tensors in their containers. `keep` is asked for each tensor, in order."""

    def __init__(self, value: Any, keep: Callable[[torch.Tensor], KeptTensor]) -> None:
        self.tensors: list[KeptTensor] = []
        self.bytes = 0
        self.build = self._builder(value, keep)

    def fresh(self) -> Any:
        return self.build(iter([kept.fresh() for kept in self.tensors]))

    def _builder(self, node: Any, keep: Callable[[torch.Tensor], KeptTensor]) -> Builder:
        self.bytes += _LEAF_BYTES
        if is_plain_tensor(node):
            self.tensors.append(keep(node))
            return next
        if isinstance(node, _ATOMS):
            return lambda _: node
        items = tree.children(node)
        if items is None:  # an array, a batch of graphs, or some other object
            self.bytes += bytes_of(node)
            kept = copy.deepcopy(node)
            return lambda _: copy.copy(kept)
        parts = [(key, self._builder(item, keep)) for key, item in items]
        if type(node) in (list, tuple):
            kind = type(node)
            return lambda tensors: kind([build(tensors) for _, build in parts])
        if type(node) is dict:
            return lambda tensors: {key: build(tensors) for key, build in parts}
        return _builder_of_container(node, parts)


def _builder_of_container(node: Any, parts: list[tuple[Any, Builder]]) -> Builder:
    """The template of a tuple is its type alone, since some check their items. That of others holds no tensor."""
    if isinstance(node, tuple):
        kind: Any = type(node)
        make = kind._make if hasattr(node, "_fields") else kind
        return lambda tensors: make([build(tensors) for _, build in parts])
    template = tree.map_tensors(lambda tensor: tensor.new_empty(0).detach(), node)
    return lambda tensors: tree.rebuild(template, [(key, build(tensors)) for key, build in parts])


def is_plain_tensor(value: Any) -> bool:
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested and not value.is_meta


def is_all_floats_and_atoms(value: Any) -> bool:
    """Whether a result holds nothing but what may be made up. Whole numbers may be ids, which must be right."""
    if isinstance(value, torch.Tensor):
        return is_plain_tensor(value) and (value.is_floating_point() or value.is_complex())
    items = tree.children(value)
    if items is None:
        return isinstance(value, _ATOMS)
    return all(is_all_floats_and_atoms(item) for _, item in items)


def bytes_of(value: Any, depth: int = 6) -> int:
    """Return roughly the bytes of the tensors, arrays and texts in a value."""
    if isinstance(value, torch.Tensor):
        return value.numel() * value.element_size() if value.layout is torch.strided else _LEAF_BYTES
    if isinstance(value, np.ndarray):
        return value.nbytes
    if isinstance(value, (str, bytes)):
        return len(value)
    items = tree.children(value) or getattr(value, "__dict__", {}).items()
    return sum(bytes_of(item, depth - 1) for _, item in items) if depth else 0
