"""Find the tensors in what a model returns or keeps, also inside distributions, other plain objects and arrays."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from . import tree

_DEPTH = 5  # of containers and objects below the first object, which may lead to a whole trainer
_CLOSED = (torch.Tensor, nn.Module, type, ModuleType, FunctionType, np.ndarray, str)
_NUMERIC_KINDS = {"b": np.bool_, "i": np.int64, "u": np.int64, "f": np.float64, "c": np.complex128}


def results(output: Any) -> dict[tree.Path, torch.Tensor]:
    """Every tensor in a model's output. An array is given as a tensor."""
    return {path: leaf for path, leaf in numbers(output) if isinstance(leaf, torch.Tensor)}


def numbers(output: Any) -> Iterator[tuple[tree.Path, torch.Tensor | float]]:
    """The same, with Python's floats."""
    seen: set[int] = set()
    for path, leaf in tree.leaves(output):
        for inner_path, item in inside(leaf, path, seen):
            if isinstance(item, (torch.Tensor, float)):
                yield inner_path, item
            elif isinstance(item, (np.ndarray, np.generic)) and item.dtype.kind in _NUMERIC_KINDS:
                yield inner_path, torch.from_numpy(np.array(item, _NUMERIC_KINDS[item.dtype.kind]))


def inside(node: Any, path: tree.Path, seen: set[int], depth: int = _DEPTH) -> Iterator[tuple[tree.Path, Any]]:
    """The leaves below a node. What is in `seen` is not opened again. No code of an object's own is run."""
    items = _items(node)
    if items is None:
        yield path, node
    elif items and depth and id(node) not in seen:
        seen.add(id(node))
        for key, item in items:
            yield from inside(item, (*path, key), seen, depth - 1)


def _items(node: Any) -> list[tuple[Any, Any]] | None:
    kind = type(node)
    if issubclass(kind, _CLOSED):
        return None
    if issubclass(kind, dict):
        return list(dict.items(node))
    if issubclass(kind, (list, tuple, deque)):
        return list(enumerate(node))
    if kind.__dictoffset__:
        return [(tree.Attribute(name), value) for name, value in object.__getattribute__(node, "__dict__").items()]
    return None


def length_of(value: Any) -> int | None:
    """Return the length of a data set, a sampler or a loader, or None if it has none."""
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
