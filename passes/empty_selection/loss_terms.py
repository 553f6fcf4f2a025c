"""Show from a run's calls that a mean is a term of a loss, so that zero in its place only leaves that term out.

The term is followed to the model's outputs. While it is alone, zero must stay zero. Once it is in a sum with other
terms, that sum may only be scaled and summed further. Anything else, and anything unknown, shows nothing.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from fxguard.rules import Call, Role, Value, tree


def _spellings(*names: str) -> frozenset[str]:
    return frozenset(form.format(name) for name in names for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__"))


_DIFFERENCES = _spellings("sub", "subtract", "rsub")
_SUMS = _spellings("add") | _DIFFERENCES
_NEGATIONS = _spellings("neg")
_PRODUCTS = _spellings("mul", "multiply")
_QUOTIENTS = _spellings("div", "divide", "truediv", "true_divide") - {"__rdiv__", "__rtruediv__"}
_JOINS = frozenset({"stack", "cat", "concat", "hstack"})
_LINEAR = _NEGATIONS | _spellings("sum", "mean", "squeeze", "unsqueeze") | {
    "view", "reshape", "flatten", "contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16",
    "cpu", "cuda", "detach", "data", "unbind", "__getitem__", "atleast_1d",
}  # fmt: skip
_KEEP_ZERO = _spellings("abs", "square", "sqrt", "relu", "tanh", "log1p")
_POWERS = frozenset({"pow", "pow_", "__pow__", "__ipow__"})
_SQUARES = _POWERS | {"square"}
_HEALTH_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_TO_NUMBER = frozenset({"item", "__float__"})
_DETACHING = frozenset({"detach", "data"})


class _Term(NamedTuple):
    """A tensor that holds the term."""

    value: Value
    alone: bool  # nothing has been added to it yet
    negated: bool  # it has been subtracted, at some step
    since: int  # the position of the call that put the term there


class _Misused(Exception):
    pass


def reaches_output(call: Call) -> bool:
    returned = {value for _, value in call.run.outputs()}
    return any(returned.intersection(later.outputs) for later in (call, *call.descendants()))


def drops_out_of_a_loss(mean: Call) -> bool:
    """Whether the result of this call is learnt, reaches a loss that the model returns, and has no other effect."""
    if len(mean.outputs) != 1 or not _is_learnt(mean):
        return False
    try:
        return _TermSearch(mean).reaches_a_loss()
    except _Misused:
        return False


class _TermSearch:
    def __init__(self, mean: Call) -> None:
        self.mean, self.run = mean, mean.run
        self.order = {call: position for position, call in enumerate(self.run.calls)}
        self.returned = list(tree.leaves(self.run.output))
        self.holders: dict[Value, _Term] = {}
        self.logs: list[Any] = []  # numbers and tensors that are taken from a whole loss, which is right

    def reaches_a_loss(self) -> bool:
        start = self.order[self.mean]
        self.holders[self.mean.outputs[0]] = _Term(self.mean.outputs[0], True, False, start)
        for call in self.run.calls[start + 1 :]:
            if terms := [self.holders[value] for value in call.inputs if value in self.holders]:
                self.follow(call, terms)
        # Where the mean was empty, its NaN shows what the model keeps of it, through Python's arithmetic too.
        if any(not any(nan is log for log in self.logs) for nan in self.run.stored_nans):
            raise _Misused
        losses = [term for term in self.holders.values() if self.is_a_loss(term)]
        return bool(losses)

    def paths(self, result: Any) -> list[tree.Path]:
        """Where the model returns this very tensor or number."""
        return [path for path, leaf in self.returned if leaf is result]

    def is_a_loss(self, term: _Term) -> bool:
        """Raises if the term ends in a feature, or in something that the model keeps, such as a running mean."""
        value, paths, is_number = term.value, self.paths(term.value), self.mean.outputs[0].rank == 0
        if not paths:
            if not any(self.order[user] > term.since for user in value.users):
                raise _Misused
            return False
        if value.source is not None and value.source.name in _DETACHING and is_number:
            return False  # a part of the loss, for the log
        if not _is_single(value) or (value.rank and not is_number):
            raise _Misused
        # Beside an output that is called a loss, one that is not is a measurement.
        named = [path for path, _ in self.returned if "loss" in str(path).lower()]
        return not term.alone or not named or any(path in named for path in paths)

    def follow(self, call: Call, terms: list[_Term]) -> None:
        if call.name in _HEALTH_TESTS or (call.by_repair and call.name in ("eq", "__eq__")):
            return
        if call.name in (*_TO_NUMBER, *_DETACHING) and not terms[0].alone and self.paths(terms[0].value):
            self.logs.append(call.result)
            return
        if call.name in _TO_NUMBER:  # a Python number can go anywhere, unless it is plainly returned
            if not self.paths(call.result):
                raise _Misused
            return
        negated = any(term.negated for term in terms) or self.negates(call)
        alone = self.stays_alone(call, terms, negated)
        results = call.inputs[:1] if call.name == "__setitem__" else call.outputs
        if not results or (call.in_place and call.inputs[0].source is None):
            raise _Misused
        for value in results:
            self.holders[value] = _Term(value, alone, negated, self.order[call])

    def negates(self, call: Call) -> bool:
        if call.name in _DIFFERENCES:
            return call.inputs[0] not in self.holders or "rsub" in call.name
        return call.name in _NEGATIONS or any(number < 0 for number in _numbers(call) if call.name in _PRODUCTS)

    def stays_alone(self, call: Call, terms: list[_Term], negated: bool) -> bool:
        """Whether the call's result is still zero when the term is. Raises if the term does not drop out of it."""
        others = [value for value in call.inputs if value not in self.holders]
        alone, comes_first = all(term.alone for term in terms), call.inputs[0] in self.holders
        if call.name in _LINEAR and comes_first:
            return alone
        if call.name in _JOINS:
            return _are_nothing(others) and alone
        if call.name == "__setitem__" and _starts_as_zeros(call.inputs[0]):
            return False
        if not call.outputs or math.prod(call.outputs[0].shape) != math.prod(terms[0].value.shape):
            raise _Misused  # it is spread over a larger tensor
        if call.name in _SUMS:
            if any(_numbers(call)) or (negated and any(map(_has_a_constant, others))):
                raise _Misused  # as in 1 - intersection / union, where no rows would cost a whole 1
            is_a_square = terms[0].value.source is not None and terms[0].value.source.name in _SQUARES
            if call.name in _DIFFERENCES and alone and (any(map(_is_a_mean, others)) or (negated and is_a_square)):
                raise _Misused  # a gap between two means, or a variance
            return _are_nothing(others) and alone
        if call.name in _PRODUCTS and len(terms) == 1 and not any(map(_carries_data, others)):
            return alone
        if call.name in _QUOTIENTS and len(terms) == 1 and call.argument(0, "input") is terms[0].value:
            return alone
        if alone and comes_first and _keeps_zero(call):
            return True
        raise _Misused


def _are_nothing(operands: list[Value]) -> bool:
    """Whether these are all zeros. Raises unless each is that, or another term."""
    terms = [value for value in operands if not _is_zeros(value)]
    for value in terms:
        if not any(origin.role in (Role.INPUT, Role.PARAMETER) for origin in _origins(value)):
            raise _Misused  # a constant, or what earlier steps have left
    return not terms


def _numbers(call: Call) -> list[float]:
    """The operands of an arithmetic call that are plain numbers."""
    return [operand for operand in call.args[:2] if isinstance(operand, (int, float))]


def _has_a_constant(value: Value) -> bool:
    """Whether a sum has a number among its terms, as `loss + 1` has."""
    call = value.source
    if call is None or call.name not in _SUMS:
        return False
    return any(_numbers(call)) or any(map(_has_a_constant, call.inputs))


def _is_a_mean(value: Value) -> bool:
    call = value.source
    if call is not None and call.name in _SQUARES | _DETACHING:
        return _is_a_mean(call.inputs[0])
    return call is not None and call.name in ("mean", "nanmean")


def _is_single(value: Value) -> bool:
    return math.prod(value.shape) == 1


def _keeps_zero(call: Call) -> bool:
    if call.name in _POWERS:
        exponent = call.argument(1, "exponent")
        return isinstance(exponent, (int, float)) and exponent > 0
    if call.name in ("clamp", "clip") and len(call.inputs) == 1:
        return bool((call.argument(1, "min") or 0) <= 0 <= (call.argument(2, "max") or 0))
    return call.name in _KEEP_ZERO


def _starts_as_zeros(value: Value) -> bool:
    call = value.source
    while call is not None and call.name in _LINEAR:
        call = call.inputs[0].source
    if call is None:
        return False
    if call.name in ("tensor", "new_tensor", "as_tensor"):
        data = call.argument(call.name == "new_tensor", "data")
        return all(isinstance(leaf, (int, float)) and leaf == 0 for _, leaf in tree.leaves(data))
    return call.name in ("zeros", "zeros_like", "new_zeros")


def _is_filled_in(value: Value) -> bool:
    """As in `losses = torch.zeros(3); losses[0] = ...`."""
    return _starts_as_zeros(value) and any(user.name == "__setitem__" for user in value.users)


def _is_zeros(value: Value) -> bool:
    return _starts_as_zeros(value) and not _is_filled_in(value)


def _origins(value: Value, through_detach: bool = True) -> set[Value]:
    """The inputs, weights and buffers whose real values flow into a tensor. A mask or an index carries none."""
    seen, frontier = {value}, [value]
    while frontier:
        current = frontier.pop()
        call = current.source
        if call is None or not current.dtype.is_floating_point or (call.name in _DETACHING and not through_detach):
            continue
        takes_only_a_type = call.name.startswith("new_") or call.name.endswith("_like")
        operands = [] if takes_only_a_type else call.inputs[:1] if call.name in ("to", "type_as") else call.inputs
        operands = operands + [v for user in current.users if user.name == "__setitem__" for v in user.inputs]
        frontier += set(operands) - seen
        seen.update(operands)
    return {origin for origin in seen if origin.source is None and origin.dtype.is_floating_point}


def _carries_data(value: Value) -> bool:
    """A factor that does is no weight: zero would wipe it out too."""
    roles = {origin.role for origin in _origins(value)}
    return Role.INPUT in roles and (Role.PARAMETER in roles or not _is_single(value))


def _is_learnt(mean: Call) -> bool:
    """A mean that no gradient could lower, such as an accuracy, is a measurement, and zero would falsify it."""
    weights = [value for call in mean.run.calls for value in call.inputs if value.role is Role.PARAMETER]
    if (
        mean.run.trace.training
        and any(weight.requires_grad for weight in weights)
        and mean.outputs[0].requires_grad is False
    ):
        return False
    learnable = Role.PARAMETER if weights else Role.INPUT
    return any(origin.role is learnable for origin in _origins(mean.outputs[0], through_detach=False))
