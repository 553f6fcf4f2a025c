"""What the nodes of an emitted graph call, apart from repairs. Saved models name these by their import paths."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable
from typing import Any

from torch import fx

from ..repair import Function
from .hooks import RepairedCall as RepairedCall
from .names import FORWARD, original_class


class ByReference:
    """The target for a function that fx cannot spell, or would spell by a long name or one that does not lead to it."""

    def __init__(self, function: Function) -> None:
        self.function, owner = function, getattr(function, "__self__", function)
        self.__name__ = re.sub(r"\W", "_", getattr(owner, "__name__", None) or getattr(function, "__name__", "call"))
        self.__module__ = "call"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __repr__(self) -> str:
        return self.__name__


def callee_of(node: fx.Node) -> Any:
    return node.target.function if isinstance(node.target, ByReference) else node.target


def python_forward(module: Any, args: Iterable[Any], kwargs: Any) -> Any:
    """The module's forward as it is written, with its repairs in the bytecode."""
    own, kwargs = getattr(module, FORWARD, None), dict(kwargs)  # fx's Interpreter passes a list for no keywords
    if own is None:
        return original_class(module).forward(module, *args, **kwargs)
    return own(*args, **kwargs)


def unpack(values: Iterable[Any], count: int) -> Any:
    """`a, b = values`, with Python's check of the length."""
    if isinstance(values, fx.Proxy):
        return values
    items = tuple(itertools.islice(values, count + 1))
    if len(items) != count:
        raise ValueError(f"{'too many' if len(items) > count else 'not enough'} values to unpack (expected {count})")
    return items
