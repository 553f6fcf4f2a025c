"""The run-time ops of the `squeeze` and `single-index` rules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxguard.rules import Repair, runtime

_SQUEEZES = (Tensor.squeeze, Tensor.squeeze_, torch.squeeze)


class KeepAxes(Repair):
    summary = "squeezes the axes that it squeezes at other sizes"
    compared_with = "an explicit reshape"
    uses_module = False

    def __init__(self, kept: dict[int, tuple[int, ...]]) -> None:
        self.kept = kept  # by the input's rank, since one line may squeeze several tensors

    def __call__(self, module: Any, call: Any, /, input: Tensor, *dims: Any, **kwargs: Any) -> Any:
        if input.dim() not in self.kept:
            return call(input, *dims, **kwargs)
        axes = [d for d in asked_axes(input.dim(), dims, kwargs) if d not in self.kept[input.dim()]]
        if not runtime.tracing():
            return call(input, tuple(axes))
        for axis in sorted(axes, reverse=True):  # the TorchScript exporter to ONNX knows no squeeze of several axes
            input = call(input, axis) if input.shape[axis] == 1 else input
        return input

    def reference(self, module: Any, call: Any, /, input: Tensor, *dims: Any, **kwargs: Any) -> Any:
        # Let the original call choose the axes, on an empty tensor whose kept axes it cannot take for length one.
        kept = self.kept.get(input.dim(), ())
        marked = input.new_empty(
            [0 if d in kept and n == 1 else n if n == 1 else n + 2 for d, n in enumerate(input.shape)], device="meta"
        )
        shape = [1 if n == 0 else n if n == 1 else n - 2 for n in call(marked, *dims, **kwargs).shape]
        if call is Tensor.squeeze_:
            return input.as_strided_(shape, input.view(shape).stride())
        return input.reshape(shape)


class KeepAxesInTurn(Repair):
    """Goes around the function that holds a squeeze which is given several tensors that can have the same shape.

    At length one, `(batch, length)` looks like `(batch, 1)`. Only the order of the calls tells them apart.
    """

    summary = KeepAxes.summary
    compared_with = KeepAxes.compared_with
    uses_module = False

    def __init__(self, kept: dict[int, tuple[tuple[int, ...], ...]]) -> None:
        self.kept = kept  # by the input's rank, and then for each squeeze of that rank

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(KeepAxes.__call__, call, args, kwargs)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(KeepAxes.reference, call, args, kwargs)

    def _run(self, squeeze: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        turns = _Turns(self.kept, squeeze)
        with turns:
            result = call(*args, **kwargs)
        if turns.has_acted and any(count != len(self.kept[rank]) for rank, count in turns.counts.items()):
            raise RuntimeError("this call squeezes other tensors than the one that was repaired: name the axes there")
        return result


class _Turns(TorchFunctionMode):
    def __init__(self, kept: dict[int, tuple[tuple[int, ...], ...]], squeeze: Any) -> None:
        super().__init__()
        self.kept, self.squeeze = kept, squeeze
        self.counts = dict.fromkeys(kept, 0)
        self.has_acted = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SQUEEZES and args and (rank := args[0].dim()) in self.kept:
            turn, self.counts[rank] = self.counts[rank], self.counts[rank] + 1
            kept = self.kept[rank][turn] if turn < len(self.kept[rank]) else ()
            if any(args[0].shape[dim] == 1 for dim in kept):
                self.has_acted = True
                return self.squeeze(KeepAxes({rank: kept}), None, func, *args, **kwargs)
        return func(*args, **kwargs)


def asked_axes(rank: int, dims: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    asked: Any = (*dims, *kwargs.values())
    asked = asked[0] if len(asked) == 1 and isinstance(asked[0], (tuple, list)) else asked
    return [d % rank for d in asked] if asked else list(range(rank))
