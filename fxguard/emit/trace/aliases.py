"""A node is given a new list or dict each time, so the forward's variable would not show what a callee did to it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from ..sites import Frame
from .scan import Untraceable


def refuse_shared(passed: Any, frames: Iterable[Frame]) -> None:
    """Raise if a list or dict in what a node is passed can still be reached from a variable of these frames."""
    wanted = {id(container) for container in _mutable_in(passed)}
    if wanted:
        variables = [value for frame, _, _ in frames for value in frame.f_locals.values()]
        if any(id(container) in wanted for container in _mutable_in(tuple(variables))):
            raise Untraceable("passes a list or dict of its own to code that may change it")


def _mutable_in(value: Any) -> Iterator[Any]:
    if type(value) in (list, dict):
        yield value
    if type(value) in (list, tuple, dict):
        for item in value.values() if type(value) is dict else value:
            yield from _mutable_in(item)
