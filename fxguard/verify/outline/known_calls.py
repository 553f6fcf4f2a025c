"""What each call returned in the real runs, so that an outline can go on without making it."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ...contract.records import Trace, Value

_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


class NoOutline(BaseException):
    """Only a full run can tell. Not an Exception, so that the model's own handlers let it pass."""


class TensorLayout(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    requires_grad: bool | None

    @staticmethod
    def of(tensor: torch.Tensor | Value) -> TensorLayout:
        strides = tensor.strides if isinstance(tensor, Value) else tensor.stride()
        if len(strides) != len(tensor.shape):
            raise NoOutline
        # The stride of an axis of length one means nothing, and differs from one route to another.
        strides = tuple(1 if length == 1 else step for length, step in zip(tensor.shape, strides, strict=True))
        return TensorLayout(tuple(tensor.shape), strides, tensor.dtype, tensor.requires_grad)

    def empty(self) -> torch.Tensor:
        """Return a tensor of this shape whose values mean nothing.

        Memory that nothing touches costs next to nothing. Whole numbers are zero, lest unseen code index by them.
        """
        tensor = torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="cpu")
        if not tensor.is_floating_point():
            tensor.zero_()
        return tensor.requires_grad_(bool(self.requires_grad))


class Result(NamedTuple):
    layouts: Any  # a TensorLayout, a tuple or list of them, or None
    in_place: bool


class KnownCalls:
    def __init__(self, traces: Iterable[Trace]) -> None:
        self._results: dict[Hashable, Result | None] = {}  # None where the runs disagree
        for trace in traces:
            for call in trace.calls:
                try:
                    key = signature(call.function, call.args, call.kwargs)
                    result = Result(_layouts(call.result), call.in_place)
                except NoOutline:
                    continue
                if self._results.setdefault(key, result) != result:
                    self._results[key] = None

    def result(self, key: Hashable) -> Result:
        if (result := self._results.get(key)) is None:
            raise NoOutline
        return result


def signature(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Hashable:
    """Return all of a call but the values in its tensors. It is the same for a recorded call and for a live one."""
    return function, _frozen(tuple(args)), tuple((name, _frozen(value)) for name, value in kwargs.items())


def _frozen(argument: Any) -> Hashable:
    if isinstance(argument, (torch.Tensor, Value)):
        return TensorLayout.of(argument)
    if isinstance(argument, _CONSTANTS):
        return repr(argument)  # which tells 1 from 1.0 and 0.0 from -0.0, and takes NaN for itself
    if isinstance(argument, slice):
        return slice, _frozen((argument.start, argument.stop, argument.step))
    if isinstance(argument, (tuple, list)):
        return isinstance(argument, list), tuple(map(_frozen, argument))
    raise NoOutline


def _layouts(result: Any) -> Any:
    if result is None:
        return None
    if isinstance(result, Value):
        return TensorLayout.of(result)
    if type(result) in (tuple, list):
        return type(result)(map(_layouts, result))
    raise NoOutline
