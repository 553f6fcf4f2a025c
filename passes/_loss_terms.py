"""Show from a run's calls that a mean is a term of a loss, so that zero in its place only leaves that term out.

The term is followed to the model's outputs. While it is alone, zero must stay zero. Once it is in a sum with other
terms, that sum may only be scaled and summed further. Anything else, and anything unknown, shows nothing.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fxguard import tree
from fxguard.rules import Call, Value


def _spellings(*names: str) -> frozenset[str]:
    return frozenset(form.format(name) for name in names for form in ("{}", "{}_", "__{}__", "__r{}__", "__i{}__"))


_SUMS = _spellings("add", "sub", "subtract", "rsub")
_PRODUCTS = _spellings("mul", "multiply")
_QUOTIENTS = _spellings("div", "divide", "truediv", "true_divide") - {"__rdiv__", "__rtruediv__"}
_JOINS = frozenset({"stack", "cat", "concat", "hstack"})
_LINEAR = _spellings("neg", "sum", "mean", "squeeze", "unsqueeze") | {
    "view", "reshape", "flatten", "contiguous", "clone", "to", "type", "type_as", "float", "double", "half", "bfloat16",
    "cpu", "cuda", "detach", "data", "unbind", "__getitem__", "atleast_1d",
}  # fmt: skip
_KEEP_ZERO = _spellings("abs", "square", "sqrt", "relu", "tanh", "log1p")
_POWERS = frozenset({"pow", "pow_", "__pow__", "__ipow__"})
_HEALTH_TESTS = frozenset({"isnan", "isinf", "isfinite"})
_DETACHING = frozenset({"detach", "data"})


class _Term(NamedTuple):
    """A tensor that holds the term."""

    value: Value
    alone: bool  # nothing has been added to it yet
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
        return _Follower(mean).reaches_a_loss()
    except _Misused:
        return False


class _Follower:
    def __init__(self, mean: Call) -> None:
        self.mean, self.run = mean, mean.run
        self.order = {call: position for position, call in enumerate(self.run.calls)}
        self.returned = [leaf for _, leaf in tree.leaves(self.run.output)]
        self.holders: dict[Value, _Term] = {}

    def reaches_a_loss(self) -> bool:
        start = self.order[self.mean]
        self.holders[self.mean.outputs[0]] = _Term(self.mean.outputs[0], True, start)
        for call in self.run.calls[start + 1 :]:
            if terms := [self.holders[value] for value in call.inputs if value in self.holders]:
                self.follow(call, terms)
        return any([self.is_a_loss(term) for term in self.holders.values()])  # noqa: C419 (each must be looked at)

    def is_a_loss(self, term: _Term) -> bool:
        """Raises if the term ends in a feature, or in something that the model keeps, such as a running mean."""
        value = term.value
        is_returned = any(value is leaf for leaf in self.returned)
        is_log = value.source is not None and value.source.name in _DETACHING and _is_single(self.mean.outputs[0])
        if is_returned and not (_is_single(value) or is_log):
            raise _Misused
        if not is_returned and not any(self.order[user] > term.since for user in value.users):
            raise _Misused
        return is_returned and not is_log

    def follow(self, call: Call, terms: list[_Term]) -> None:
        if call.name in _HEALTH_TESTS or (call.by_repair and call.name in ("eq", "__eq__")):
            return
        if call.name in ("item", "__float__"):  # a Python number can go anywhere, unless it is plainly returned
            if not any(call.result is leaf for leaf in self.returned):
                raise _Misused
            return
        alone = self.stays_alone(call, terms)
        results = call.inputs[:1] if call.name == "__setitem__" else call.outputs
        if not results or (call.in_place and call.inputs[0].source is None):
            raise _Misused
        for value in results:
            self.holders[value] = _Term(value, alone, self.order[call])

    def stays_alone(self, call: Call, terms: list[_Term]) -> bool:
        """Whether the call's result is still zero when the term is. Raises if the term does not drop out of it."""
        others = [value for value in call.inputs if value not in self.holders]
        alone, comes_first = all(term.alone for term in terms), call.inputs[0] in self.holders
        if call.name in _LINEAR and comes_first:
            return alone
        if call.name in _JOINS:
            return self.is_added_to_nothing(others) and alone
        if call.name == "__setitem__" and _starts_as_zeros(call.inputs[0]):
            return False
        if not call.outputs or math.prod(call.outputs[0].shape) != math.prod(terms[0].value.shape):
            raise _Misused  # it is spread over a larger tensor
        if call.name in _SUMS:
            if any(isinstance(operand, (int, float)) and operand for operand in call.args[:2]):
                raise _Misused  # as in 1 - intersection / union, where no rows would cost a whole 1
            return self.is_added_to_nothing(others) and alone
        if call.name in _PRODUCTS and len(terms) == 1 and not any(map(_carries_data, others)):
            return alone
        if call.name in _QUOTIENTS and len(terms) == 1 and call.argument(0, "input") is terms[0].value:
            return alone
        if alone and comes_first and (call.name in _KEEP_ZERO or _is_positive_power(call)):
            return True
        raise _Misused

    def is_added_to_nothing(self, others: list[Value]) -> bool:
        """Whether the other operands are all zeros. Raises unless each is that, or another term."""
        terms = [value for value in others if not _is_zeros(value)]
        for value in terms:
            if not any(origin.name.startswith(("input", "parameter")) for origin in _origins(value)):
                raise _Misused  # a constant, or what earlier steps have left
        return not terms


def _is_single(value: Value) -> bool:
    return math.prod(value.shape) == 1


def _is_positive_power(call: Call) -> bool:
    exponent = call.argument(1, "exponent")
    return call.name in _POWERS and isinstance(exponent, (int, float)) and exponent > 0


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
    origins = {origin.name.split()[0] for origin in _origins(value)}
    return {"input", "parameter"} <= origins or ("input" in origins and not _is_single(value))


def _is_learnt(mean: Call) -> bool:
    """A mean that no gradient could lower, such as an accuracy, is a measurement, and zero would falsify it."""
    weights = [value for call in mean.run.calls for value in call.inputs if value.name.startswith("parameter")]
    if mean.run.training and any(weight.requires_grad for weight in weights) and mean.outputs[0].requires_grad is False:
        return False
    learnable = "parameter" if weights else "input"
    return any(origin.name.startswith(learnable) for origin in _origins(mean.outputs[0], through_detach=False))
