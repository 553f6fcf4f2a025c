"""Notice when a script trains on NaN, and in a traced step find the call that makes the first one."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from ...core import private, tree
from ...core.location import Location
from .loop_calls import LoopCall
from .timeline import ScriptStep, Timeline

_BAD_LOSSES_IN_A_ROW = 20  # a scaler skips each such step without a word, so the job would learn nothing
#: An infinity from these is meant, as in a mask. They only move values, or leave them unset.
_NOT_MAKING = re.compile(r"full|fill|empty|where|pad|triu|tril|^(new_)?tensor|^get$|^to$")
_OVERFLOWING = re.compile(r"exp|pow|mul|square|sum|prod|linear|conv|mm$")


class Origin(NamedTuple):
    """The call that has made a value which is not finite."""

    call: LoopCall
    name: str
    is_given: bool = False  # it was given such a value, which no watched call has made
    is_in_backward: bool = False

    @property
    def needs_training(self) -> bool:
        """Whether untrained weights may be the cause: they overflow, or pass no threshold and so select nothing."""
        if self.is_given:
            return False
        return bool(_OVERFLOWING.search(self.name)) or any(not tensor.numel() for tensor in self.call.tensors)


class FiniteWatch:
    def __init__(self, timeline: Timeline, halt: Callable[[str, Location | None], NoReturn]) -> None:
        """`halt` is given what is not finite, and the line of the last backward."""
        self.timeline, self.halt = timeline, halt
        self.has_bad_loss = False  # since the gradients were last cleared
        self.line: Location | None = None
        self._in_a_row = 0
        self._first_nan: Origin | None = None
        self._first_infinity: Origin | None = None
        timeline.at_end_of_computed_step.append(self.look_at_weights)

    @property
    def origin(self) -> Origin | None:
        """An infinity comes first if it is all there is, or if the first NaN was made from one."""
        nan, infinity = self._first_nan, self._first_infinity
        if nan and infinity and any(bool(tensor.isinf().any()) for tensor in _floats(nan.call.tensors)):
            return infinity
        return nan or infinity

    def look_at_loss(self, loss: Any) -> bool:
        """Return whether the tensor that a backward starts from is not finite."""
        is_bad = isinstance(loss, torch.Tensor) and loss.numel() == 1 and not math.isfinite(abs(loss.item()))
        self.has_bad_loss |= is_bad
        self._in_a_row = self._in_a_row + 1 if is_bad else 0
        return is_bad

    def after_backward(self) -> None:
        if self._in_a_row >= _BAD_LOSSES_IN_A_ROW:
            self.halt("The loss is not finite, step after step", self.line)

    def forget_loss(self) -> None:
        self.has_bad_loss = False

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.has_bad_loss and not hasattr(optimizer, "found_inf"):  # with that, a fused optimizer skips by itself
            self.halt("The loss is not finite", self.line)

    def look_at_weights(self, step: ScriptStep) -> None:
        if not step.trains:
            return
        for body in step.models:
            weights = [each.detach() for each in _floats(body.weights) if each.requires_grad]
            norms = [norm.to("cpu", torch.float32) for norm in private.norms(weights)] if weights else []
            if norms and torch.stack(norms).isnan().any():
                self.halt("The loss is not finite" if self.has_bad_loss else "The weights become NaN", self.line)

    def trace(self, call: Callable[[], LoopCall], name: str, inputs: list[torch.Tensor], result: Any) -> None:
        """Look at one call of a traced step. `call` is asked for its record only if that is needed."""
        outputs = _floats(tree.tensors(result))
        if self._first_nan or not outputs or _NOT_MAKING.search(name):
            return
        if all(bool(tensor.isfinite().all()) for tensor in outputs):
            self._watch_backward(call(), name, outputs)
            return
        others = [tensor for tensor in _floats(inputs) if not any(tensor is output for output in outputs)]
        if any(bool(tensor.isnan().any()) for tensor in outputs):
            self._first_nan = Origin(call(), name, is_given=any(bool(tensor.isnan().any()) for tensor in others))
        elif not self._first_infinity and all(bool(tensor.isfinite().all()) for tensor in others):
            self._first_infinity = Origin(call(), name)

    def _watch_backward(self, call: LoopCall, name: str, outputs: list[torch.Tensor]) -> None:
        def look(made: tuple[torch.Tensor | None, ...], given: tuple[torch.Tensor | None, ...]) -> None:
            if self.origin is None and _are_finite(given) and not _are_finite(made):
                self._first_nan = Origin(call, name, is_in_backward=True)

        if outputs[0].grad_fn is not None:
            outputs[0].grad_fn.register_hook(look)


def _floats(tensors: list[Any]) -> list[torch.Tensor]:
    dense = [each for each in tensors if each.layout is torch.strided and not each.is_nested and not each.is_meta]
    return [each for each in dense if each.is_floating_point() and not torch.nn.parameter.is_lazy(each)]


def _are_finite(tensors: tuple[torch.Tensor | None, ...]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in _floats([each for each in tensors if each is not None]))
