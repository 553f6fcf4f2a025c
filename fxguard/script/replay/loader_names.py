"""Name a script's loaders as its author would."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader

from ..inside import stack
from ..inside.timeline import LoaderOrigin, ordinal

_OF_ONE_STAGE = re.compile(r"(train|val|eval|test|predict)\w*loader")  # as Lightning's hooks are named
_MOST_ITEMS = 8  # of a dict or a list that may hold loaders


def origin_of(frame: FrameType) -> LoaderOrigin:
    """Return where the loader comes from that is being made in this frame."""
    functions = (each.f_code.co_name for each in stack.users_frames(frame))
    return LoaderOrigin(stack.users_line(frame), next(filter(_OF_ONE_STAGE.search, functions), ""))


def new_name(loader: DataLoader[Any], origin: LoaderOrigin, caller: FrameType, taken: Collection[str]) -> str:
    """Return a name that is not taken. `caller` is about to go through the loader."""
    own = _variable_of(loader, caller) or origin.function
    return next(name for name in _names(loader, own, origin, caller) if name not in taken)


def _names(loader: DataLoader[Any], own: str, origin: LoaderOrigin, caller: FrameType) -> Iterator[str]:
    """A loader that is gone through from a second place, as for a last evaluation, is named with that line."""
    if own:
        yield own
        yield from (f"{own} at {line}" for line in stack.users_lines(caller)[-1:])
        yield from (f"the {ordinal(number)} {own}" for number in itertools.count(2))
    source = f"from {origin.line}" if origin.line else f"of a {type(loader.dataset).__name__}"
    yield f"the loader {source}"
    yield from (f"the {ordinal(number)} loader {source}" for number in itertools.count(2))


def _variable_of(loader: DataLoader[Any], caller: FrameType) -> str:
    """Return the script's own name for the loader. The outermost is the most telling, as `val_loader` for `loader`."""
    for frame in reversed(stack.users_frames(caller)):
        for name, value in _variables(frame):
            if isinstance(value, DataLoader) and vars(value).get("base_dataloader", value) is loader:
                return name
    return ""


def _variables(frame: FrameType) -> Iterator[tuple[str, Any]]:
    """Yield the entries of small dicts first, since `loaders['val']` says more than the variable of a loop."""
    variables = dict(frame.f_locals)
    if "self" in variables:
        variables.update(getattr(variables["self"], "__dict__", {}))
    for name, value in variables.items():
        if type(value) is dict and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{key!r}]", item) for key, item in value.items() if type(key) is str)
    yield from variables.items()
    for name, value in variables.items():
        if type(value) in (list, tuple) and len(value) <= _MOST_ITEMS:
            yield from ((f"{name}[{position}]", item) for position, item in enumerate(value))
