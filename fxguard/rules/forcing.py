"""Force a selection to no rows or to one, to find faults that the example's own rows cannot show."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..core import ops
from . import Call, Case, Role, Run, Study, Value
from .statements import statements_from

_KEEPING_A_MASK = ops.REARRANGEMENTS | {"view_as", "to", "bool"}


@dataclass(frozen=True)
class _Force:
    key: Any
    hits: int
    mask: Tensor = field(compare=False)

    def __call__(self) -> TorchFunctionMode:
        forced = torch.zeros_like(self.mask, memory_format=torch.contiguous_format)
        if self.hits:
            forced.view(-1)[int((self.mask != 0).flatten().byte().argmax())] = 1
        pairs = [(self.mask, forced)] + ([(~self.mask, ~forced)] if self.mask.dtype == torch.bool else [])
        return _Substitute(pairs)


class _Substitute(TorchFunctionMode):
    """Replaces masks by value, so that a guard which computes the same mask again sees the forced one too."""

    def __init__(self, pairs: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.pairs = pairs

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        writes = (
            name == "__setitem__"
            or (name.startswith("__i") and name != "__invert__")
            or (name[-2:-1] != "_" and name.endswith("_"))
        )
        first = 1 if writes else 0  # what is written to must stay itself
        swapped = {key: self.swap(value) for key, value in (kwargs or {}).items()}
        return func(*args[:first], *map(self.swap, args[first:]), **swapped)

    def swap(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.swap, value))
        if not isinstance(value, Tensor):
            return value
        for old, new in self.pairs:
            # Parity may run on another device than the sweep did.
            if (value.dtype, value.shape) == (old.dtype, old.shape) and torch.equal(value, old.to(value.device)):
                return new.to(value.device, copy=True)
        return value


def forced_runs(study: Study, hits: int) -> Iterator[Run]:
    """The example, run with each of its selections in turn forced to `hits` rows."""
    if study.example.failure or any(failure.run.case.rows for failure in study.failures):
        return iter(())  # the next round will get to it, once what fails by itself is repaired
    return study.explore(_cases(study.example, hits))


def _cases(example: Run, hits: int) -> Iterator[Case]:
    tried: list[Tensor] = []
    for call in sorted((c for c in example.reads if c.selects), key=lambda call: call.occurrence):
        mask = _mask(call)
        data = mask.data if mask else None
        if mask is None or data is None or not data.numel() or int(data.count_nonzero()) == hits:
            continue
        if any(_same(data, other) for other in tried) or _is_guarded_elsewhere(call, mask):
            continue
        tried.append(data)
        yield Case(example.size, force=_Force(call.key, hits, data), note="a selection forced")


def _same(a: Tensor | None, b: Tensor) -> bool:
    return a is not None and a.shape == b.shape and a.dtype == b.dtype and torch.equal(a, b)


def _mask(call: Call) -> Value | None:
    """The call's mask, before any reshaping."""
    mask = next((value for value in reversed(call.inputs) if value.data is not None), None)
    while (
        mask
        and (source := mask.source)
        and (source.name in _KEEPING_A_MASK or (source.name == "__getitem__" and not source.selects))
    ):
        if source.inputs[0].data is None or 0 < source.inputs[0].data.numel() > mask.data.numel():  # type: ignore[union-attr]
            break
        mask = source.inputs[0]
    return mask


def _is_guarded_elsewhere(call: Call, mask: Value) -> bool:
    """Whether the code may know the number of rows without asking the mask, which forcing would contradict."""
    assert mask.data is not None
    origins, frontier = set(), [mask]
    while frontier:
        value = frontier.pop()
        if value.dtype == torch.bool and value.source:
            frontier += value.source.inputs
        else:
            origins.add(value)
            if value.source and value.source.name in (*_KEEPING_A_MASK, "__getitem__") and not value.source.selects:
                frontier += value.source.inputs[:1]
    compared = mask.source.inputs if mask.source and mask.source.name in ("eq", "__eq__", "ne", "__ne__") else []
    if not any(value.role is Role.INPUT for value in (mask, *(v for c in mask.makers() for v in c.inputs))):
        return True  # a constant, such as the identity
    if len(compared) == 2 and any(all(_reaches(origin, side) for side in compared) for origin in origins):
        return True  # labels against themselves
    for origin in origins:  # as in x[x == x.max()], or a loop over labels.unique()
        if any(c.name in (*ops.SUMMARIES, "unique") and origins.intersection(c.inputs) for c in origin.makers()):
            return True
    reads = call.run.reads
    position = reads.index(call)
    counts = [r for r in reads[position + 1 :] if r.inputs and r.inputs[0].dtype == torch.int64 and not r.selects]
    for read in (*reads[:position], *counts):
        if (read.selects and read.name not in ("unique", "bincount")) or _is_assertion(read):
            continue
        used = [value for c in (read, *read.ancestors()) for value in c.inputs]
        if origins.intersection(used) and not any(_same(value.data, mask.data) for value in used):
            return True
    return False


def _reaches(start: Value, end: Value) -> bool:
    return start is end or any(start in c.inputs for c in end.makers())


def _is_assertion(call: Call) -> bool:
    """Whether the call is the test of an `assert`, or of an `if` that raises."""
    for statement in statements_from(call.location):
        if isinstance(statement, ast.If):
            return isinstance(statement.body[0], ast.Raise)
        return isinstance(statement, ast.Assert)
    return False
