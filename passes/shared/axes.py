"""Which axes of a tensor hold the samples."""

from __future__ import annotations

from typing import NamedTuple

from fxguard.rules import Call, Dim, Study, Value


class BatchAxis(NamedTuple):
    """An axis whose length changes with the batch."""

    dim: int
    per_sample: int  # its length for each sample; 0 if it is no multiple of the batch, as B + 1 and B * B are not


def batch_axes(study: Study, call: Call, value: Value) -> list[BatchAxis]:
    """For one of the call's tensors."""
    position = [*call.inputs, *call.outputs].index(value)
    seen = [(call.run.size, value)]
    for twin in study.twins(call):
        same = (twin.inputs + twin.outputs)[position : position + 1]
        seen += [(twin.run.size, other) for other in same if other.rank == value.rank]
    found = []
    for axis in range(value.rank):
        lengths = [(size, other.shape[axis]) for size, other in seen]
        if len({length for _, length in lengths}) > 1 or any(isinstance(length, Dim) for _, length in lengths):
            found.append(BatchAxis(axis, _per_sample(lengths)))
    return found


def only_batch_axis(study: Study, call: Call, value: Value) -> BatchAxis | None:
    """None unless the tensor has the same number of rows for each sample, along one axis."""
    axes = batch_axes(study, call, value)
    return axes[0] if len(axes) == 1 and axes[0].per_sample else None


def _per_sample(lengths: list[tuple[int, int]]) -> int:
    count = lengths[0][1] // lengths[0][0]
    for size, length in lengths:
        if length != count * size or (isinstance(length, Dim) and not _is_proportional(length)):
            return 0
    return count


def _is_proportional(length: Dim) -> bool:
    return all((length.formula / symbol).is_number for symbol in length.formula.free_symbols)
