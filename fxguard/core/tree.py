"""Walk nested inputs and outputs: tuples, lists, mappings, named tuples and dataclasses.

torch's pytree treats dataclasses and dict subclasses as leaves unless they are registered, and models return both.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.fx.immutable_collections import immutable_dict

Path = tuple[Any, ...]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]  # `(args, kwargs)`
_ATOMS = frozenset({type(None), bool, int, float, str})


class Leaf:
    """Marks a dataclass that is not to be walked into."""


class Attribute(str):
    """A key in a path that names an attribute of a plain object."""


class Name(str):
    """A first key in a path that says in words what lies under it, and so takes the place of the root's name."""


def children(node: Any) -> list[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for a leaf."""
    if node is None or isinstance(node, (torch.Tensor, Leaf, torch.Size, str, int, float)):
        return None
    if isinstance(node, (tuple, list)):
        return list(enumerate(node))
    if isinstance(node, Mapping):
        return list(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return [(field.name, getattr(node, field.name, None)) for field in dataclasses.fields(node)]
    return None


def rebuild(node: Any, items: list[tuple[Any, Any]]) -> Any:
    """A container of the same type as `node` that holds `items`."""
    if isinstance(node, (tuple, list)):
        values = [value for _, value in items]
        return type(node)(*values) if hasattr(node, "_fields") else type(node)(values)
    if type(node) in (dict, immutable_dict):  # which is what fx's Interpreter passes
        return dict(items)
    result: Any = copy.copy(node)
    for key, value in items:
        if isinstance(node, Mapping):
            result[key] = value
        else:
            object.__setattr__(result, key, value)
    return result


def leaves(node: Any, path: Path = (), whole: type | None = None) -> Iterator[tuple[Path, Any]]:
    """Containers of the type `whole` count as leaves."""
    items = None if type(node) is whole else children(node)
    if items is None:
        yield path, node
    for key, item in items or ():
        yield from leaves(item, (*path, key), whole)


def at(node: Any, path: Path) -> Any:
    for key in path:
        node = dict(children(node) or ())[key]
    return node


def tensors(node: Any) -> list[torch.Tensor]:
    if isinstance(node, torch.Tensor):
        return [node]
    found = []
    for _, item in children(node) or ():
        if item is not None and not isinstance(item, (int, float, str)):  # torch 2.6 cannot trace a test of `_ATOMS`
            found += tensors(item)
    return found


def map_leaves(function: Callable[[Path, Any], Any], node: Any, path: Path = (), whole: type | None = None) -> Any:
    items = None if type(node) is whole else children(node)
    if items is None:
        return function(path, node)
    return rebuild(node, [(key, map_leaves(function, item, (*path, key), whole)) for key, item in items])


def map_tensors(function: Callable[[torch.Tensor], Any], node: Any) -> Any:
    return map_leaves(lambda _, leaf: function(leaf) if isinstance(leaf, torch.Tensor) else leaf, node)


def substitute(node: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """`node` with `function` applied to all that is of this kind, also in slices.

    A container that refuses its new items becomes a plain tuple or dict.
    """
    if type(node) in _ATOMS:  # most arguments are, and this runs for each
        return node
    if isinstance(node, kind):
        return function(node)
    if type(node) is tuple:
        return tuple([substitute(item, kind, function) for item in node])
    if isinstance(node, slice):
        return slice(*substitute((node.start, node.stop, node.step), kind, function))
    items = children(node)
    if items is None:
        return node
    items = [(key, substitute(item, kind, function)) for key, item in items]
    try:
        return rebuild(node, items)
    except Exception:
        return tuple(item for _, item in items) if isinstance(node, (tuple, list)) else dict(items)


def same(a: Any, b: Any) -> bool:
    """Whether two arguments are known to be equal. `==` may give an array, or raise."""
    if a is b:
        return True
    if isinstance(a, np.ndarray) or isinstance(b, np.ndarray):
        return type(a) is type(b) and a.dtype == b.dtype and np.array_equal(a, b)
    try:
        equal = a == b
    except Exception:
        return False
    return isinstance(equal, (bool, np.bool_)) and bool(equal)


def input_name(path: Path) -> str:
    """For a path in `Inputs`: "input 0", "input mask"."""
    return spell(f"input {path[1]}", path[2:])


def spell(root: str, path: Path) -> str:
    if path and isinstance(path[0], Name):
        name = path[0][0].upper() + path[0][1:] if root[:1].isupper() else path[0]
        return spell(str(name), path[1:])
    return root + "".join(f".{key}" if isinstance(key, Attribute) else f"[{key!r}]" for key in path)
