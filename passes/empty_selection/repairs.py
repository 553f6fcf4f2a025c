"""The run-time ops of the `empty-selection` rule."""

from __future__ import annotations

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from fxguard.rules import Repair, runtime, tree
from fxguard.rules.arguments import by_key, call_with, requested_shape

_ODD_ROWS = 13  # a number of rows that no other axis is likely to have
FAR = 100  # from zero, and from any usual threshold; it fits in every integer type


def implied_length(shape: Any, wanted: list[Any]) -> int:
    """What -1 stands for if each empty axis had one row."""
    return math.prod([n for n in shape if n]) // math.prod([n for n in wanted if n > 0])


class EmptyView(Repair):
    summary = "gives no rows the shape that rows get"
    compared_with = "the shape of one row"
    uses_module = False
    seen: frozenset[int] = frozenset()

    def __init__(self, length: int | None = None, seen: frozenset[int] = frozenset()) -> None:
        self.length = length  # for -1, where the empty input's shape does not imply it
        self.seen = seen  # for the reference alone: what -1 stood for in the original's calls that had rows

    def __call__(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        wanted = requested_shape(args, kwargs)
        if runtime.follows_data(input.numel()):
            return call(input, self._for_any_rows(input.shape, wanted))
        if input.numel() or -1 not in wanted or 0 not in wanted:
            return call(input, *args, **kwargs)
        length = implied_length(input.shape, wanted) if self.length is None else self.length
        return call(input, [length if n == -1 else n for n in wanted])

    def _for_any_rows(self, shape: Any, wanted: list[Any]) -> list[Any]:
        """For a graph that cannot ask whether there are rows. Their number must then be in both shapes."""
        given, asked = ([0 if runtime.follows_data(n) else n for n in lengths] for lengths in (shape, wanted))
        if self.length is not None or 0 not in asked:
            return wanted
        return [implied_length(given, asked) if known == -1 else n for n, known in zip(wanted, asked, strict=True)]

    def reference(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(input, *args, **kwargs)
        except RuntimeError:
            wanted = [n for _, n in tree.leaves((args, kwargs))]
            wanted = list(wanted[0]) if isinstance(wanted[0], torch.Size) else wanted
            shape = [n or 1 for n in wanted]
            row = input.new_empty([n or 1 for n in input.shape])
            if len(self.seen) == 1:
                row = input.new_empty(-math.prod(shape) * min(self.seen))
            return input.sum() + input.new_zeros(
                [m and n for m, n in zip(wanted, row.reshape(shape).shape, strict=True)]
            )


def _zero_if_empty(rows: Tensor, result: Tensor) -> Tensor:
    return torch.where(torch.full((), rows.numel(), device=result.device) > 0, result, 0)


class EmptyMean(Repair):
    summary = "an empty mean adds zero to the loss"
    compared_with = "zero"
    uses_module = False

    def __call__(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if runtime.follows_data(input.numel()):
            return _zero_if_empty(input, call(input, *args, **kwargs))
        return call(input, *args, **kwargs) if input.numel() else input.sum(*args, **kwargs)

    def reference(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = call(input, *args, **kwargs)
        return result if input.numel() else torch.zeros_like(result)


class EmptyLoss(EmptyMean):
    """Also covers a cross entropy whose targets are all `ignore_index`."""

    def __call__(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        loss = call(input, *args, **kwargs)
        if loss.dim():
            return loss
        if runtime.follows_data(input.numel()):
            loss = _zero_if_empty(input, loss)
        elif not input.numel():
            return input.sum().to(loss.dtype)
        target = args[0] if args else kwargs.get("target")
        if target is None or target.is_floating_point():
            return loss
        return torch.where((target != kwargs.get("ignore_index", -100)).any(), loss, 0)

    def reference(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        loss = call(input, *args, **kwargs)
        nothing_counted = loss.isnan().all() and call(input, *args, **{**kwargs, "reduction": "sum"}) == 0
        return torch.zeros_like(loss) if nothing_counted else loss


class EmptyRatio(Repair):
    """For a mean that is written as a sum over a count."""

    summary = EmptyMean.summary
    compared_with = "zero"
    uses_module = False

    def __call__(self, module: Any, call: Any, /, total: Any, count: Any, **kwargs: Any) -> Any:
        if not isinstance(count, Tensor) and isinstance(total, Tensor) and runtime.follows_data(count):
            count = torch.full((), count, device=total.device)
        if isinstance(count, Tensor):
            nothing = (count == 0) & ((total == 0).all() if isinstance(total, Tensor) else total == 0)
            return call(total, torch.where(nothing, torch.ones_like(count), count), **kwargs)
        if count == 0 and isinstance(total, Tensor):
            return call(total, (total == 0).to(total.dtype), **kwargs)
        return call(total, 1 if count == 0 and total == 0 else count, **kwargs)

    def reference(self, module: Any, call: Any, /, total: Any, count: Any, **kwargs: Any) -> Any:
        is_empty = not torch.as_tensor(total).any() and not torch.as_tensor(count).any()
        return total * 1.0 if is_empty else call(total, count, **kwargs)


class EmptyExtreme(Repair):
    summary = "takes zero as the extreme of no rows, which reaches no output"
    compared_with = "another stand-in value"
    uses_module = False

    def __init__(self, fill: float = 0.0) -> None:
        self.fill = fill

    def __call__(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            return call(input, *args, **kwargs)
        except (RuntimeError, IndexError):
            if input.numel():
                raise
        stand_in = input.new_full([n or 1 for n in input.shape], self.fill) + input.sum().to(input.dtype)
        return call(stand_in, *args, **kwargs)

    def reference(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return FarExtreme(FAR)(module, call, input, *args, **kwargs)


class FarExtreme(Repair):
    """Another stand-in for the extreme of no rows: near `value`, and not in the first row.

    It is the reference of `EmptyExtreme`, and so shares no code with it.
    """

    def __init__(self, value: int) -> None:
        self.value = value

    def __call__(self, module: Any, call: Any, /, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        if input.numel():
            return call(input, *args, **kwargs)
        with contextlib.suppress(RuntimeError, IndexError):  # it works if the empty axis is not the one reduced
            return call(input, *args, **kwargs)
        rows = input.new_tensor([self.value, self.value + 1, self.value - 1])
        axis = input.shape.index(0)
        shape = [n or 1 for d, n in enumerate(input.shape) if d != axis]
        return call(rows.expand(*shape, 3).movedim(-1, axis), *args, **kwargs)


class NoRows(Repair):
    summary = "no rows in, no rows out, and zero gradients"
    compared_with = "a row that is then dropped"
    uses_module = False

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = by_key(args, kwargs)
        empty = {k: v for k, v in given.items() if isinstance(v, Tensor) and v.dim() and v.shape[0] == 0}
        if not empty:
            return call(*args, **kwargs)
        # One row of zeros shows the result's shape and ties it to the weights. Its cotangent is zero.
        padded = {key: torch.cat([value, value.new_zeros(1, *value.shape[1:])]) for key, value in empty.items()}
        return tree.map_tensors(lambda t: t.narrow(0, 0, 0), call_with(call, {**given, **padded}))

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        if all(t.dim() == 0 or len(t) for t in tree.tensors((args, kwargs))):
            return call(*args, **kwargs)
        with torch.no_grad():
            # Copies, so that statistics which the repair lets its made-up row into show as a difference.
            args, kwargs = tree.map_tensors(
                lambda t: t.new_zeros(_ODD_ROWS, *t.shape[1:]) if t.shape[:1] == (0,) else t.clone(), (args, kwargs)
            )
            result = call(*args, **kwargs)
        if any(t.shape[:1] != (_ODD_ROWS,) for t in tree.tensors(result)):
            raise ValueError("the result does not have a row for each row of the input")
        return tree.map_tensors(lambda t: t.new_empty(0, *t.shape[1:]), result)
