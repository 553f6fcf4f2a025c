"""A call's arguments as one mapping, so that a repair can name them by position or by keyword."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

Key = int | str


def by_key(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Key, Any]:
    given: dict[Key, Any] = dict(enumerate(args))
    given.update(kwargs)
    return given


def by_name(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    by_position = {name: args[i] for i, name in enumerate(names[: len(args)])}  # torch 2.6 traces no uneven `zip`
    return {**by_position, **kwargs}


def call_with(call: Any, given: Mapping[Any, Any]) -> Any:
    args = [value for key, value in given.items() if isinstance(key, int)]
    return call(*args, **{key: value for key, value in given.items() if isinstance(key, str)})


def requested_shape(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The shape that a `view` or `reshape` asks for, however it was passed."""
    shape = (*args, *kwargs.values())
    return list(shape[0] if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape)
