"""Notice when a script trains on NaN, and in a traced step find the call that makes the first one."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from ...core import private, tree
from ...core.location import Location
from ..account import SkippedWork
from . import stack
from .loop_calls import LoopCall
from .timeline import ScriptStep, Timeline

_BAD_LOSS, _BAD_GRADIENT = "The loss is not finite", "A gradient is not finite"
_BAD_LOSSES_IN_A_ROW = 20  # a scaler skips each such step without a word, so the job would learn nothing
#: An infinity from these is meant, as in a mask. They only move values, or leave them unset.
_NOT_MAKING = re.compile(r"full|fill|empty|where|pad|triu|tril|^(new_)?tensor|^get$|^to$")
_OVERFLOWING = re.compile(r"exp|pow|mul|square|sum|prod|linear|conv|mm$")


class BadValue(NamedTuple):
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


class SpoiltBackward(NamedTuple):
    """A backward that has left something which is not finite. The update that uses it may come steps later."""

    message: str
    line: Location | None
    step: int
    when: str
    skipped: SkippedWork


class FiniteWatch:
    def __init__(self, timeline: Timeline, halt: Callable[[SpoiltBackward], NoReturn]) -> None:
        self.timeline, self.halt = timeline, halt
        self.spoilt: SpoiltBackward | None = None  # the first since the gradients were last cleared
        self._line: Location | None = None  # of the last computed backward
        self._bad_losses_in_a_row = 0
        self._first_of_them: SpoiltBackward | None = None
        self._first_nan: BadValue | None = None
        self._first_infinity: BadValue | None = None
        timeline.at_end_of_computed_step.append(self.look_at_weights)

    @property
    def origin(self) -> BadValue | None:
        """An infinity comes first if it is all there is, or if the first NaN was made from one."""
        nan, infinity = self._first_nan, self._first_infinity
        if nan and infinity and any(bool(tensor.isinf().any()) for tensor in _floats(nan.call.tensors)):
            return infinity
        return nan or infinity

    def after_backward(self, loss: Any, weights: list[torch.nn.Parameter]) -> bool:
        """`weights` are those of the models that were computed. Returns whether all is finite."""
        is_bad_loss = isinstance(loss, torch.Tensor) and loss.numel() == 1 and not math.isfinite(abs(loss.item()))
        if is_bad_loss or weights:
            self._line = stack.users_line(sys._getframe())
        self._bad_losses_in_a_row = self._bad_losses_in_a_row + 1 if is_bad_loss else 0
        if not is_bad_loss and (not weights or _norms(_gradients_of(weights)).isfinite().all()):
            return True
        self.spoilt = self.spoilt or self._now(_BAD_LOSS if is_bad_loss else _BAD_GRADIENT)
        if self._bad_losses_in_a_row == 1:
            self._first_of_them = self._now(f"{_BAD_LOSS}, step after step")
        if self._first_of_them and self._bad_losses_in_a_row >= _BAD_LOSSES_IN_A_ROW:
            self.halt(self._first_of_them)
        return False

    def _now(self, message: str) -> SpoiltBackward:
        return SpoiltBackward(
            message, self._line, self.timeline.step.number, self.timeline.when(), self.timeline.skipped()
        )

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        """A script may have mended its gradients by now. A fused optimizer that a scaler drives skips by itself."""
        if self.spoilt is None or hasattr(optimizer, "found_inf"):
            return
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        if self.spoilt.message == _BAD_LOSS or _norms(_gradients_of(weights)).isnan().any():
            self.halt(self.spoilt)

    def look_at_weights(self, step: ScriptStep) -> None:
        """For a script that makes its own updates. An infinite weight may be meant, as a mask."""
        weights = [weight for body in step.models for weight in body.weights if weight.requires_grad]
        if step.trains and _norms(weights).isnan().any():
            self.halt(self.spoilt or self._now("The weights become NaN"))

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
            self._first_nan = BadValue(call(), name, is_given=any(bool(tensor.isnan().any()) for tensor in others))
        elif not self._first_infinity and all(bool(tensor.isfinite().all()) for tensor in others):
            self._first_infinity = BadValue(call(), name)

    def _watch_backward(self, call: LoopCall, name: str, outputs: list[torch.Tensor]) -> None:
        def look(made: tuple[torch.Tensor | None, ...], given: tuple[torch.Tensor | None, ...]) -> None:
            if self.origin is None and _are_finite(given) and not _are_finite(made):
                self._first_nan = BadValue(call, name, is_in_backward=True)

        if outputs[0].grad_fn is not None:
            outputs[0].grad_fn.register_hook(look)


def _floats(tensors: list[Any]) -> list[torch.Tensor]:
    dense = [each for each in tensors if each.layout is torch.strided and not each.is_nested and not each.is_meta]
    return [each for each in dense if each.is_floating_point() and not torch.nn.parameter.is_lazy(each)]


def _gradients_of(weights: list[torch.nn.Parameter]) -> list[torch.Tensor]:
    return [weight.grad for weight in weights if weight.grad is not None]


def _norms(tensors: list[Any]) -> torch.Tensor:
    floats = [tensor.detach() for tensor in _floats(tensors)]
    if len({(tensor.device, tensor.dtype) for tensor in floats}) == 1:
        return torch.stack(private.norms(floats))
    return torch.tensor([tensor.norm().item() for tensor in floats], device="cpu")


def _are_finite(tensors: tuple[torch.Tensor | None, ...]) -> bool:
    return all(bool(tensor.isfinite().all()) for tensor in _floats([each for each in tensors if each is not None]))
