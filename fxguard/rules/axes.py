"""Which axes of a tensor hold the samples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ..core import ops
from . import Call, Dim, Run, Study, Value, tree


class BatchAxis(NamedTuple):
    """An axis whose length changes with the batch."""

    dim: int
    per_sample: int  # its length for each sample; 0 if it is no multiple of the batch, as B + 1 and B * B are not


def batch_axes(study: Study, call: Call, value: Value) -> list[BatchAxis]:
    """For one of the call's tensors."""
    seen = [(call.run, value), *_in_other_runs(study, call, value)]
    found = []
    for axis in range(value.rank):
        lengths = [(run, other.shape[axis]) for run, other in seen if other.rank == value.rank]
        if len({length for _, length in lengths}) > 1 or any(isinstance(length, Dim) for _, length in lengths):
            found.append(BatchAxis(axis, _per_sample(lengths)))
    return found


def _in_other_runs(study: Study, call: Call, value: Value) -> Iterator[tuple[Run, Value]]:
    """A result is looked up also where the call has other operands, as a `stack` of the rows has."""
    is_result = value not in call.inputs
    position = (call.outputs if is_result else call.inputs).index(value)
    for twin in study.twins(call, same_inputs=not is_result):
        tensors = twin.outputs if is_result else twin.inputs
        if position < len(tensors):
            yield twin.run, tensors[position]


def only_batch_axis(study: Study, call: Call, value: Value) -> BatchAxis | None:
    """None unless the tensor has the same number of rows for each sample, along one axis."""
    axes = batch_axes(study, call, value)
    return axes[0] if len(axes) == 1 and axes[0].per_sample else None


def cut_axis(call: Call) -> int | None:
    """The axis along which a call cuts its input."""
    if not call.inputs or call.inputs[0] is not call.argument(0, "tensor") or not call.inputs[0].rank:
        return None
    if call.name in ops.CUTS:
        dim = call.given("dim", 0)
        return dim % call.inputs[0].rank if isinstance(dim, int) else None
    if call.name == "narrow" and isinstance(dim := call.given("dim"), int):
        return dim % call.inputs[0].rank
    index = [item for _, item in tree.leaves(call.args[1])] if call.name == "__getitem__" else []
    for axis, item in enumerate(index):
        if not tree.same(item, slice(None)):
            return axis if isinstance(item, slice) else None
    return None


def _per_sample(lengths: list[tuple[Run, int]]) -> int:
    first_run, first_length = lengths[0]
    count = first_length // first_run.size
    return count if all(_is_multiple(run, length, count) for run, length in lengths) else 0


def _is_multiple(run: Run, length: int, count: int) -> bool:
    """Whether the length is `count` times the batch, at every size that the run speaks for."""
    if length != count * run.size:
        return False
    if not isinstance(length, Dim) or length.formula == count * run.batch.formula:
        return True
    return not run.where(lambda at: at(length) != count * at(run.batch))  # 5 * (B // 5) is B at multiples of 5
