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
from ..core import tree
from ..core.formula import Dim
from ..sizes import SizeSet, union

# A length among their arguments says how long the result is, and does not enter its values.
_SHAPING = frozenset({
    "view", "reshape", "unflatten", "expand", "broadcast_to", "repeat", "tile", "repeat_interleave", "narrow", "split",
    "chunk", "tensor_split", "getitem", "setitem", "as_strided", "pad", "interpolate", "zeros", "ones", "empty", "rand",
    "randn", "new_zeros", "new_ones", "new_empty", "new", "size", "resize",
})  # fmt: skip
_FILLING = {"full": 0, "new_full": 1}  # the position of the shape
# Their result is no different in kind for having lost the batch axis.
_NO_STATISTIC = frozenset({"any", "all", "is_all_true", "is_any_true", "getitem", "select", "unbind"}) | _SHAPING
_RUNNING = frozenset({"cumsum", "cumprod", "logcumsumexp"})
_QUESTIONS = frozenset({"bool", "equal", "allclose"})
_PER_ELEMENT = frozenset({"bernoulli", "poisson", "normal", "binary_cross_entropy", "gaussian_nll_loss", "assert",
                          "assert_async"})  # fmt: skip
#: Not finite for some finite operand. The number is the position of that operand.
_POLES = {
    **dict.fromkeys(("log", "log2", "log10", "log1p", "logit", "sqrt", "rsqrt", "reciprocal", "exp", "exp2"), 0),
    **dict.fromkeys(("expm1", "acos", "asin", "atanh", "acosh", "sinh", "cosh", "lgamma", "digamma", "erfinv"), 0),
    **dict.fromkeys(("arccos", "arcsin", "arctanh", "arccosh", "gammaln", "psi", "ndtri", "erfcx", "matrix_exp"), 0),
    **dict.fromkeys(("i0", "i1", "modified_bessel_i0", "modified_bessel_i1", "mvlgamma", "multigammaln"), 0),
    **dict.fromkeys(("logdet", "slogdet", "det", "rdiv", "rtruediv", "rpow"), 0),
    **dict.fromkeys(("div", "divide", "true_divide", "truediv", "itruediv", "idiv", "floor_divide", "floordiv"), 1),
    **dict.fromkeys(("remainder", "mod", "fmod", "xlogy", "xlog1py"), 1),
}
#: Each multiplies as often as an operand or a length says, so it can overflow by any of them. So can a polynomial.
_POWERS = frozenset({"pow", "float_power", "matrix_power", "ldexp", "prod", "cumprod", "polygamma", "zeta"})
# Calls that look up their whole numbers in a table: the position of the table, and its axis or that of `dim`.
_ALONG_DIM = frozenset({
    "index_select", "index_add", "index_copy", "index_fill", "index_reduce", "gather", "scatter", "scatter_add",
    "scatter_reduce",
})  # fmt: skip
_CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss", "multi_margin_loss"})
_OTHER_LOOKUPS = frozenset({"embedding_bag", "take", "put", "take_along_dim", "index_put"})
_KEEP_NUMBERS = frozenset({
    "to", "long", "int", "cuda", "cpu", "type_as", "view", "reshape", "unsqueeze", "squeeze", "expand", "expand_as",
    "repeat", "repeat_interleave", "flatten", "contiguous", "clone", "detach", "roll", "flip", "getitem",
})  # fmt: skip
_FINDING_PLACES = {"argmax": 1, "argmin": 1, "max": 1, "min": 1, "argsort": 1, "sort": 1, "topk": 2}  # of `dim`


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
        """Whether a replay is as good as a run of the model: each sensitive call looks up numbers that no input made."""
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


def plain_name(call: Call) -> str:
    """The same for a function, its operator and its form that works in place."""
    return call.name.removeprefix("linalg_").removeprefix("special_").strip("_")


def _starts_following(call: Call, has_other_axes: bool) -> bool:
    name = plain_name(call)
    if name in _NO_STATISTIC:
        return False
    arguments = [leaf for _, leaf in tree.leaves((call.args[_FILLING.get(name, -1) + 1 :], call.kwargs))]
    if any(isinstance(argument, (Dim, torch.SymFloat)) for argument in arguments):
        return True
    before = max(map(_batch_axes, call.inputs), default=0)
    if name in _RUNNING and isinstance(dim := call.argument(1, "dim"), int) and call.inputs[0].rank:
        return isinstance(call.inputs[0].shape[dim], Dim)
    usual = before if has_other_axes else 1  # with fewer it is a statistic, and with more a table
    return before > 0 and any(_batch_axes(value) != usual for value in call.outputs)


def _batch_axes(value: Value) -> int:
    return sum(isinstance(length, Dim) for length in value.shape)


def _is_sensitive(call: Call, following: set[Value], starts: bool) -> bool:
    name, has_following = plain_name(call), not following.isdisjoint(call.inputs)
    if call.can_fail_on_values:
        return has_following or (name not in _PER_ELEMENT and any(map(_batch_axes, call.inputs)))
    if name in _QUESTIONS:
        return has_following
    if starts and any(value.dtype == torch.float16 for value in call.outputs):
        return True  # a sum overflows early there
    if name == "pow" and _is_natural(call.argument(1, "exponent")):
        return False
    if name in _POWERS or "_polynomial_" in name:
        return has_following or starts
    if name not in _POLES:
        return False
    operand = call.argument(_POLES[name], "other" if _POLES[name] else "input")
    return isinstance(operand, Value) and operand in following


def _is_natural(exponent: Any) -> bool:
    return type(exponent) in (int, float) and exponent >= 0 and exponent == int(exponent)


def indices(call: Call) -> Iterator[tuple[Value, int | None]]:
    """Each tensor that the call looks up, with the length of the table if that is known."""
    name = plain_name(call)
    whole = [value for value in call.inputs if value.dtype in (torch.int64, torch.int32)]
    if not whole:
        return
    first = call.inputs[0]
    if name in ("getitem", "setitem"):
        yield from _subscripts(first, call.args[1])
    elif name in _ALONG_DIM and isinstance(index := call.argument(2, "index"), Value):
        dim = call.argument(1, "dim")
        yield index, first.shape[dim] if isinstance(dim, int) and first.rank else None
    elif name in _CLASS_LOSSES and first.rank:
        yield whole[0], first.shape[min(first.rank - 1, 1)]
    elif name == "embedding":
        yield first, call.inputs[1].shape[0]
    elif name == "one_hot" and call.argument(1, "num_classes", -1) != -1:
        yield first, call.argument(1, "num_classes")
    elif name in _OTHER_LOOKUPS:
        yield from ((index, None) for index in whole)


def _subscripts(table: Value, subscript: Any) -> Iterator[tuple[Value, int | None]]:
    items = [item for item in (subscript if isinstance(subscript, (tuple, list)) else [subscript]) if item is not None]
    axis = 0
    for position, item in enumerate(items):
        if isinstance(item, Value):
            yield item, table.shape[axis] if -table.rank <= axis < table.rank else None
        axis = position + 1 - len(items) if item is ... else axis + 1


def may_run_off(call: Call) -> SizeSet:
    """The sizes at which the call's indices are not plainly within its tables."""
    return union(_beyond(call, index, length) for index, length in indices(call))


def _is_within(call: Call, index: Value, length: int | None) -> bool:
    return _bound(index) is not None and length is not None and not _beyond(call, index, length)


def _beyond(call: Call, index: Value, length: int | None) -> SizeSet:
    bound = _bound(index)
    return call.run.sizes if bound is None or length is None else call.where(lambda at: at(bound) > at(length))


def _bound(index: Value) -> int | None:
    """A length that all of the numbers are below, and none is negative. None if that is not plain to see."""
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
    if source.name in _FINDING_PLACES and source.inputs[0].rank and index is source.outputs[-1]:
        default = None if source.name.endswith(("max", "min")) else -1
        dim = source.argument(_FINDING_PLACES[source.name], "dim", default)
        return source.inputs[0].shape[dim] if type(dim) is int else None
    return None


def _keeps_numbers(call: Call) -> bool:
    """Positions often get an offset, such as the length of a cache, which is zero when there is none."""
    name = plain_name(call)
    if name in ("add", "radd", "sub") and type(offset := call.argument(1, "other")) is int:
        return offset == 0
    return name in _KEEP_NUMBERS


def _counts_from_zero(arange: Call) -> bool:
    given = arange.args
    has_others = "start" in arange.kwargs or "step" in arange.kwargs
    return not has_others and (len(given) == 1 or (len(given) == 2 and type(given[0]) is int and given[0] == 0))


def _is_written(value: Value) -> bool:
    return any(user.name == "__setitem__" and user.inputs[0] is value for user in value.users)
