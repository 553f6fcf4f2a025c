"""What the nodes of an emitted graph call at run time."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from ..repair import Function, Repair
from .patch import Edit, Hook, original_class

SELF = "_fxguard_self"  # a graph has no other way to name its own module
FORWARD = "_fxguard_forward"  # where a module with a graph keeps an instance-level Python forward


def node_name(repair: Repair) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", type(repair).__name__).lower().strip("_")


class RepairedCall:
    """The target of a rewritten node. The node's first argument is the module."""

    def __init__(self, callee: Function, edits: Sequence[Edit], module: nn.Module) -> None:
        self.callee = (callee,)  # as a bare attribute, a tensor's method looks like ours to the Dynamo of torch 2.10
        self.edits, self.hook = edits, Hook(module, None, edits)
        self.__name__ = node_name(edits[0][1])
        self.__module__ = type(edits[0][1]).__module__

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        steps, repair = self.edits[0]
        if len(self.edits) == 1 and not steps:
            return repair(module, self.callee[0], *args, **kwargs)
        if self.hook.module is not module:  # a replica's
            return Hook(module, None, self.edits).run(self.callee[0], *args, **kwargs)
        return self.hook.run(self.callee[0], *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return RepairedCall, (self.callee[0], self.edits, nn.Module())

    def __repr__(self) -> str:
        return f"{self.__module__}.{self.__name__}"


class ByReference:
    """The target for a function that fx would spell by a name which may not lead back to it, or cannot spell."""

    def __init__(self, function: Function) -> None:
        self.function, owner = function, getattr(function, "__self__", function)
        self.__name__ = re.sub(r"\W", "_", getattr(owner, "__name__", None) or getattr(function, "__name__", "call"))
        self.__module__ = "call"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return self.__name__


def python_forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The one node of a module whose forward must stay Python."""
    own = module._fxguard_forward
    return original_class(module).forward(module, *args, **kwargs) if own is None else own(*args, **kwargs)


def unpack(values: Iterable[Any], count: int) -> tuple[Any, ...]:
    """`a, b = values`, with Python's check of the length."""
    items = tuple(itertools.islice(values, count + 1))
    if len(items) != count:
        raise ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack (expected {count})")
    return items


@dataclass
class Layout:
    """What a graph assumes of its module. If a user later changes that, the Python forward runs instead."""

    children: dict[str, list[str]] = field(default_factory=dict)  # of each container that the forward walks
    missing: dict[str, bool] = field(default_factory=dict)  # whether each attribute it tests is None

    def changed(self) -> str:
        """A Python expression in `self`, or nothing if the graph assumes nothing."""
        tests = [f"self.{name} is {'not ' * missing}None" for name, missing in self.missing.items()]
        for path, names in self.children.items():
            owner = f"self.get_submodule({path!r})" if path else "self"
            tests.append(f"[*{owner}._modules] != {names!r}")
        return " or ".join(tests)
