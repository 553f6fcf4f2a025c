"""Sum up the arguments of a call, so that two calls that do the same work can be told to be alike."""

from __future__ import annotations

import enum
from typing import Any

import numpy as np
import torch

from ...core import tree

_SETTINGS = (int, float, str, bytes, np.generic)
_CONSTANTS = (type(None), bool, torch.Size, torch.dtype, torch.device, enum.Enum, type(...))


class Signature:
    """The form of some arguments, with the tensors and the settings that were found in them.

    Numbers and texts are `settings`, and no part of the form, since some differ in each step.
    """

    __slots__ = ("form", "is_whole", "settings", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.settings: list[Any] = []
        self.is_whole = True  # False if some object may hold more than the form says
        self.form = tuple([self._form(item) for item in args]), self._form(kwargs) if kwargs else ()

    def _form(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.is_nested or value.layout is not torch.strided:
                return self._unknown(value)
            self.tensors.append(value)
            return value.shape, value.dtype, value.device, value.requires_grad, type(value)
        if isinstance(value, _CONSTANTS):
            return value
        if isinstance(value, _SETTINGS):
            self.settings.append(value)
            return type(value)
        items = tree.children(value)
        if items is None:
            return self._unknown(value)
        return tuple([(key, self._form(item)) for key, item in items])

    def _unknown(self, value: Any) -> Any:
        self.is_whole = False
        return type(value)


def spell_shapes(shapes: list[torch.Size]) -> str:
    return " and ".join(str(tuple(shape)) for shape in shapes[:3])
