"""Hand each torch call of the script to whatever needs it: a backward, a watch, or the replay of heavy arithmetic."""

from __future__ import annotations

import sys
from typing import Any

import torch

from ...core import private, tree
from ..batching.watch import BatchingWatch
from ..replay import work
from ..replay.arithmetic import ArithmeticReplay
from ..replay.modules import ModuleReplay
from ..replay.watching import note_table
from . import stack
from .edited_lines import EditedLines
from .finite import FiniteWatch
from .loop_calls import LoopCalls
from .new_lines import NewLines
from .switch import Switch
from .timeline import Timeline

_WATCHING = 20  # the work that this adds to a call
_SQUEEZES = frozenset({torch.squeeze, torch.Tensor.squeeze, torch.Tensor.squeeze_})


class TorchCalls:
    def __init__(
        self,
        timeline: Timeline,
        switch: Switch,
        modules: ModuleReplay,
        loop: LoopCalls,
        finite: FiniteWatch,
        batching: BatchingWatch,
    ) -> None:
        self.batching = batching
        self.timeline, self.switch, self.modules, self.loop, self.finite = timeline, switch, modules, loop, finite
        self.arithmetic = ArithmeticReplay(timeline, modules)
        self.new_lines = NewLines(timeline)
        self.edited_lines = EditedLines(timeline) if timeline.orders.edited_lines else None
        self._special: dict[Any, Any] = {
            torch.Tensor.backward: self._backward,
            torch.autograd.backward: self._backward,
            torch.autograd.grad: self._gradients_of,
        }
        if timeline.orders.kept_axes:
            self._special.update(dict.fromkeys(_SQUEEZES, self._squeeze))

    def handle(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.edited_lines:
            self.edited_lines.note_call(function, args)
        if function in self._special:
            return self._special[function](function, args, kwargs)
        step = self.timeline.step
        if self.modules.watch is None and not step.is_computed:
            result = self.arithmetic.call(function, args, kwargs)
            if type(result) is torch.Tensor and result.grad_fn is not None and not self.modules.depth:
                self.new_lines.note(stack.direct_caller(sys._getframe(2)))
            return result
        if not step.sites and step.batch is None:  # the script is still setting up
            return function(*args, **kwargs)
        return self._watched(function, args, kwargs)

    def _watched(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        watch = self.modules.watch
        if private.is_transformed():
            if watch is not None:
                watch.trace()
            return function(*args, **kwargs)
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if watch is None and (frame := stack.direct_caller(sys._getframe())):
                self.loop.failed = error, self.loop.call(function, args, kwargs, frame)
            raise
        if watch is not None:
            watch.torch_call(function, args, kwargs, result)
        outputs = tree.tensors(result)
        if not outputs or any(tensor.is_nested for tensor in outputs):
            return result
        name, inputs = private.function_named(function), tree.tensors((*args, *kwargs.values()))
        self.batching.accumulation.note_call(name, result)
        if watch is None and not any(tensor.is_nested for tensor in inputs):
            self.timeline.spend(work.of_call(name, inputs, outputs) + _WATCHING)
            note_table(self.modules.extremes, name, inputs)
            if frame := stack.direct_caller(sys._getframe()):
                self.loop.note(function, args, kwargs, inputs, result, frame)
                self.new_lines.note(frame)
        if self.timeline.step.number in self.timeline.orders.traced and (users := stack.users_frames(sys._getframe())):
            self.finite.trace(lambda: self.loop.call(function, args, kwargs, users[0]), name, inputs, result)
        return result

    def _squeeze(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        frame = stack.direct_caller(sys._getframe())
        kept = self.loop.with_axes_kept(function, args, kwargs, frame) if frame else None
        return self._watched(function, args, kwargs) if kept is None else kept

    def _backward(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        timeline, gradients = self.timeline, self.modules.gradients
        with self.switch.off():
            if not self.modules.bodies.weight_shapes:  # the script's model is bare tensors, and has no module
                timeline.call_model(stack.users_line(sys._getframe()))
            if self.modules.watch is not None:
                self.modules.watch.trace()
            step = timeline.step
            timeline.note_backward()
            self.batching.before_backward(args[0])
            self.new_lines.note(stack.direct_caller(sys._getframe()))
            if not step.is_skipping:
                gradients.write_owed_zeros()
            gradients.are_wanted = True
            try:
                function(*args, **kwargs)
            finally:
                gradients.are_wanted = False
            only = kwargs.get("inputs")
            self.modules.after_backward(tree.tensors(args[0]), only if only is None else tree.tensors(only))
            weights = [weight for body in step.models for weight in body.weights]
            if self.finite.after_backward(args[0], weights):
                gradients.remember(weights)

    def _gradients_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """In place of `torch.autograd.grad`, for which a replayed call does not lead back to its weights."""
        if self.modules.watch is not None:
            self.modules.watch.trace()
        with self.switch.off():
            self.new_lines.note(stack.direct_caller(sys._getframe()))
            if not self.timeline.step.has_replayed:
                return function(*args, **kwargs)
            found = function(*args, **{**kwargs, "allow_unused": True, "materialize_grads": False})
            pairs = zip(tree.tensors(args[1]), found, strict=False)
            return tuple(self.modules.gradients.of(each).detach() if made is None else made for each, made in pairs)
