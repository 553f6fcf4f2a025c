"""Take a picture of the Python state that a module's code can reach, to tell later whether any of it has changed.

A picture is shallow and cheap. It does not hold the values of tensors, and of a long list only its length and its ends.
"""

from __future__ import annotations

import collections
import functools
import itertools
import random
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from ...core import private
from ...core.code import Owner, is_users_file, is_users_module, owner_of_module

_DEPTH = 3
_ENDS = 8  # items at each end of a sequence
_MOST_ENTRIES = 200  # of a dict
_SMALL_ARRAY = 64  # elements
_ATOMS = frozenset({type(None), bool, int, float, str, bytes})


class Camera:
    """Takes one picture. What it meets twice it looks at once."""

    def __init__(self) -> None:
        self.size = 0  # a count of the values in the picture
        self._met: set[int] = set()

    def of_module(self, module: nn.Module) -> Any:
        attributes = [(name, self.of(value)) for name, value in private.own_attributes(module)]
        slots = [[id(item) for item in table.values()] for table in private.slot_tables(module)]
        return attributes, slots, self._of_class(type(module))

    def of(self, value: Any, depth: int = _DEPTH) -> Any:
        self.size += 1
        if type(value) in _ATOMS:
            return value
        if isinstance(value, torch.Tensor):
            return id(value)
        if not depth or id(value) in self._met or isinstance(value, nn.Module):
            return id(value)
        self._met.add(id(value))
        if isinstance(value, (list, tuple)):
            ends = value if len(value) <= 2 * _ENDS else (*value[:_ENDS], *value[-_ENDS:])
            return len(value), [self.of(item, depth - 1) for item in ends]
        if isinstance(value, dict):
            entries = list(dict.values(value)) if len(value) <= _MOST_ENTRIES else []
            return len(value), [self.of(item, depth - 1) for item in entries]
        return self._of_object(value, depth)

    def _of_object(self, value: Any, depth: int) -> Any:
        if isinstance(value, (set, collections.deque)):
            return len(value), id(value[-1]) if value and isinstance(value, collections.deque) else None
        if isinstance(value, np.ndarray):
            return value.tobytes() if value.size <= _SMALL_ARRAY else id(value)
        if isinstance(value, (random.Random, np.random.Generator, np.random.RandomState, itertools.count)):
            return _state_of(value)
        if isinstance(value, MethodType):
            return self.of(value.__func__, depth), self.of(value.__self__, depth - 1)
        if isinstance(value, FunctionType):
            return self._of_function(value)
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, ModuleType) or owner_of_module(type(value).__module__) is Owner.FXGUARD:
            return id(value)
        own = vars(value) if type(value).__dictoffset__ else None
        return id(value), self.of(own, depth)

    def _of_class(self, kind: type) -> Any:
        """The user's classes may keep counters of their own, and their methods may read globals."""
        tables = [vars(base) for base in kind.__mro__ if is_users_module(base.__module__)]
        return [self.of(value) for table in tables for name, value in table.items() if not name.startswith("__")]

    def _of_function(self, function: FunctionType) -> Any:
        if not is_users_file(function.__code__.co_filename):  # it may be a decorator around one of the user's
            return self.of(getattr(function, "__wrapped__", None))
        names = _names_in(function.__code__)
        values = [function.__globals__[name] for name in names if name in function.__globals__]
        for module in [value for value in values if isinstance(value, ModuleType) and is_users_module(value.__name__)]:
            values += [vars(module)[name] for name in names if name in vars(module)]
        for cell in function.__closure__ or ():
            values.append(_content(cell))
        return [self.of(value) for value in values]


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[str, ...]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return tuple(dict.fromkeys([*code.co_names, *inner]))


def _content(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # it is not assigned yet
        return None


def _state_of(source: Any) -> Any:
    if isinstance(source, np.random.Generator):
        return str(source.bit_generator.state)
    if isinstance(source, np.random.RandomState):
        return _digest(source.get_state())
    if isinstance(source, random.Random) and not isinstance(source, random.SystemRandom):
        return hash(source.getstate())
    return repr(source)


def _digest(state: Any) -> Any:
    return int(state[1][0]), state[2]  # the first word of the key, and the position in it


def of_generators() -> Any:
    """Return what changes when Python's or numpy's own generator draws a number."""
    return hash(random.getstate()), _digest(np.random.get_state())
