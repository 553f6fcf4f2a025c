"""Find the calls in a symbolic run that its shapes prove nothing about.

Most values belong to one sample and are the same at every batch size. A few *follow the size*: a count such as
`arange(B)`, a statistic over the batch, a table of pairs, and all that is computed from those. A call is *sensitive* if
it can fail on its values, and they follow the size.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from ..contract.cover import Cover
from ..contract.records import Call, Role, Value
from ..core import ops, tree
from ..core.formula import Dim
from ..sizes import SizeSet, union

_FILLING = {"full": 0, "new_full": 1}  # the position of the shape


@dataclass(frozen=True)
class Sensitivity:
    following: frozenset[Call]  # the calls whose values follow the size
    sensitive: tuple[Call, ...]
    lookups: frozenset[Call]  # the sensitive calls that may run off the end of a table

    @property
    def can_raise(self) -> bool:
        return bool(self.raising)

    @property
    def raising(self) -> tuple[Call, ...]:
        """The sensitive calls that may raise. The others may only give a value that is not finite."""
        return tuple(call for call in self.sensitive if call in self.lookups or call.can_fail_on_values)

    @property
    def follows_from_size(self) -> bool:
        """Whether a replay is as good as a run of the model: each call looks up numbers that no input made."""
        if len(self.lookups) < len(self.sensitive):
            return False
        numbers = [v for call in self.lookups for v in call.inputs if not v.dtype.is_floating_point]
        makers = [call for index in numbers for call in index.makers()]
        operands = [*numbers, *(value for call in makers for value in call.inputs)]
        return all(value.role is not Role.INPUT for value in operands) and not any("rand" in c.name for c in makers)


def sensitivity(cover: Cover) -> Sensitivity:
    following: set[Call] = set()
    values: set[Value] = set()
    sensitive, lookups = [], set()
    for call in cover.calls:
        for index, length in indices(call):
            if (index in values or isinstance(length, Dim)) and not _is_within(call, index, length):
                lookups.add(call)
        starts = _starts_following(call, has_other_axes=cover.grid is not None)
        if call in lookups or _is_sensitive(call, values, starts):
            sensitive.append(call)
        if starts or not values.isdisjoint(call.inputs):
            following.add(call)
            values.update(call.inputs[:1] if call.name == "__setitem__" else call.outputs)
    return Sensitivity(frozenset(following), tuple(sensitive), frozenset(lookups))


def _starts_following(call: Call, has_other_axes: bool) -> bool:
    name = ops.plain_name(call.name)
    if name in ops.NO_STATISTIC:
        return False
    arguments = [leaf for _, leaf in tree.leaves((call.args[_FILLING.get(name, -1) + 1 :], call.kwargs))]
    if any(isinstance(argument, (Dim, torch.SymFloat)) for argument in arguments):
        return True
    before = max(map(_batch_axes, call.inputs), default=0)
    if name in ops.RUNNING_TOTALS and isinstance(dim := call.given("dim"), int) and call.inputs[0].rank:
        return isinstance(call.inputs[0].shape[dim], Dim)
    usual = before if has_other_axes else 1  # with fewer it is a statistic, and with more a table
    return before > 0 and any(_batch_axes(value) != usual for value in call.outputs)


def _batch_axes(value: Value) -> int:
    return sum(isinstance(length, Dim) for length in value.shape)


def _is_sensitive(call: Call, following: set[Value], starts: bool) -> bool:
    name, has_following = ops.plain_name(call.name), not following.isdisjoint(call.inputs)
    if call.can_fail_on_values:
        return has_following or (name not in ops.CHECKING_EACH_ELEMENT and any(map(_batch_axes, call.inputs)))
    if call.name in ops.QUESTIONS:
        return has_following
    if starts and any(value.dtype == torch.float16 for value in call.outputs):
        return True  # a sum overflows early there
    if name == "pow" and _is_natural(call.argument(1, "exponent")):
        return False
    if name in ops.POWERS or "_polynomial_" in name:
        return has_following or starts
    if name in ops.WITH_A_POLE:
        operand = call.argument(0, "input")
    elif name in ops.WITH_A_POLE_IN_OTHER:
        operand = call.argument(1, "other")
    else:
        return False
    return isinstance(operand, Value) and operand in following


def _is_natural(exponent: Any) -> bool:
    return type(exponent) in (int, float) and exponent >= 0 and exponent == int(exponent)


def indices(call: Call) -> Iterator[tuple[Value, int | None]]:
    """Yield each tensor that the call looks up, with the length of the table if that is known."""
    name = ops.plain_name(call.name)
    whole = [value for value in call.inputs if value.dtype in (torch.int64, torch.int32)]
    if not whole:
        return
    first = call.inputs[0]
    if name in ("getitem", "setitem"):
        yield from _subscripts(first, call.args[1])
    elif name in ops.INDEXING_ALONG_DIM and isinstance(index := call.given("index"), Value):
        dim = call.given("dim")
        yield index, first.shape[dim] if isinstance(dim, int) and first.rank else None
    elif name in ops.CLASS_LOSSES and first.rank:
        yield whole[0], first.shape[min(first.rank - 1, 1)]
    elif name == "embedding":
        yield first, call.inputs[1].shape[0]
    elif name == "one_hot" and call.given("num_classes", -1) != -1:
        yield first, call.given("num_classes")
    elif name in ops.OTHER_LOOKUPS:
        yield from ((index, None) for index in whole)


def _subscripts(table: Value, subscript: Any) -> Iterator[tuple[Value, int | None]]:
    items = [item for item in (subscript if isinstance(subscript, (tuple, list)) else [subscript]) if item is not None]
    axis = 0
    for position, item in enumerate(items):
        if isinstance(item, Value):
            yield item, table.shape[axis] if -table.rank <= axis < table.rank else None
        axis = position + 1 - len(items) if item is ... else axis + 1


def may_run_off(call: Call) -> SizeSet:
    """Return the sizes at which the call's indices are not plainly within its tables."""
    return union(_beyond(call, index, length) for index, length in indices(call))


def _is_within(call: Call, index: Value, length: int | None) -> bool:
    return _bound(index) is not None and length is not None and not _beyond(call, index, length)


def _beyond(call: Call, index: Value, length: int | None) -> SizeSet:
    bound = _bound(index)
    return call.run.sizes if bound is None or length is None else call.where(lambda at: at(bound) > at(length))


def _bound(index: Value) -> int | None:
    """Return a length that all of the numbers are below, and none is negative. None if that is not plain to see."""
    source = index.source
    while source is not None and _keeps_numbers(source) and not _is_written(index):
        index, source = source.inputs[0], source.inputs[0].source
    if source is None or _is_written(index):
        return None
    if source.name == "randperm" or (source.name == "arange" and _counts_from_zero(source)):
        return index.shape[0]
    if source.name == "randint":
        limits = [argument for argument in source.args if isinstance(argument, int)]
        return limits[-1] if limits and min(limits) >= 0 else None
    if source.name in ops.FINDING_POSITIONS and source.inputs[0].rank and index is source.outputs[-1]:
        default = None if source.name.endswith(("max", "min")) else -1
        dim = source.given("dim", default)
        return source.inputs[0].shape[dim] if type(dim) is int else None
    return None


def _keeps_numbers(call: Call) -> bool:
    """Whether a call passes on the numbers in its input unchanged.

    Positions often get an offset, such as the length of a cache, which is zero when there is none.
    """
    name = ops.plain_name(call.name)
    if name in ("add", "radd", "sub") and type(offset := call.argument(1, "other")) is int:
        return offset == 0
    return name in ops.KEEPING_NUMBERS


def _counts_from_zero(arange: Call) -> bool:
    given = arange.args
    has_others = "start" in arange.kwargs or "step" in arange.kwargs
    return not has_others and (len(given) == 1 or (len(given) == 2 and type(given[0]) is int and given[0] == 0))


def _is_written(value: Value) -> bool:
    return any(user.name == "__setitem__" and user.inputs[0] is value for user in value.users)
