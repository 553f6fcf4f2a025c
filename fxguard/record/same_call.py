"""Tell whether one call is like another, so that it may be given a result like the other's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from ..contract.records import Call, Value
from ..core import private, tree
from ..core.formula import Dim
from . import shape_rules

_CONSTANTS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)


def has_same_constants(call: Call, twin: Call) -> bool:
    """Whether the arguments other than tensors are equal. A length that follows an axis equals nothing."""

    def is_same(new: Any, old: Any) -> bool:
        if isinstance(new, Value) or isinstance(old, Value):
            return type(new) is type(old)
        return not isinstance(new, Dim) and tree.same(new, old)

    return _all_arguments(call, twin, is_same)


def differs_only_in_axes(call: Call, twin: Call) -> bool:
    """Whether two calls differ only in lengths that follow an axis, and no weight has such a length."""
    if call.function is not twin.function:
        return False
    if any(isinstance(length, Dim) for weight in shape_rules.weights_of(call) for length in weight.shape):
        return False

    def is_alike(new: Any, old: Any) -> bool:
        if isinstance(new, Dim):
            return call.name == "interpolate"  # it alone of the layers with a rule takes lengths as arguments
        if not isinstance(new, Value) or not isinstance(old, Value):
            return not isinstance(old, Value) and isinstance(new, _CONSTANTS) and new == old
        if (new.dtype, new.rank) != (old.dtype, old.rank):
            return False
        return all(isinstance(mine, Dim) or mine == theirs for mine, theirs in zip(new.shape, old.shape, strict=True))

    return _all_arguments(call, twin, is_alike)


def _all_arguments(call: Call, twin: Call, test: Callable[[Any, Any], bool]) -> bool:
    """Whether the two calls nest their arguments alike, and each pair of them passes the test."""
    mine, theirs = (dict(tree.leaves((each.args, each.kwargs))) for each in (call, twin))
    return list(mine) == list(theirs) and all(map(test, mine.values(), theirs.values()))


def fake_signature(node: Any) -> Any:
    """Return all that a call's result can depend on in these fake arguments, or None if that is unknown."""
    if isinstance(node, torch.Tensor):
        if not private.is_plain_fake(node):
            return None
        return tuple(map(fake_signature, (*node.shape, *node.stride()))), node.dtype, node.device, node.requires_grad
    if isinstance(node, torch.SymInt):
        return private.expression(node)[0]
    if isinstance(node, _CONSTANTS):
        return type(node), node
    if isinstance(node, (tuple, list, slice)):
        parts = tuple(map(fake_signature, (node.start, node.stop, node.step) if isinstance(node, slice) else node))
        return None if None in parts else (type(node), parts)
    return None
