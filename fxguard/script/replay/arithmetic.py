"""Replay heavy arithmetic that lies outside any replayed module: an average of the weights, a loss on large logits.

Only floats that are made up anyway are touched: weights, gradients, and what follows from a replayed result.
"""

from __future__ import annotations

from typing import Any

import torch

from ...core import private, tree
from ..inside.timeline import Timeline
from . import work
from .kept import SMALL, is_all_floats_and_atoms
from .modules import ModuleReplay
from .results import KeptResult
from .signature import Signature
from .watching import note_table

_NAMES = """
    add sub mul div truediv pow neg abs exp sqrt square lerp addcmul addcdiv copy zero clamp clone norm vector_norm sum
    mean matmul mm bmm addmm baddbmm einsum linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d lstm gru scaled_dot_product_attention multi_head_attention_forward softmax log_softmax logsumexp
    relu relu6 leaky_relu gelu silu elu hardswish sigmoid tanh dropout layer_norm group_norm normalize interpolate
    max_pool2d avg_pool2d adaptive_avg_pool2d masked_fill cat cross_entropy nll_loss kl_div mse_loss l1_loss
    smooth_l1_loss binary_cross_entropy_with_logits
"""
_ARITHMETIC = frozenset(name + ending for name in _NAMES.split() for ending in ("", "_"))
_MOST_RESULTS = 4096
_VALUES = 2**10  # that are kept of each result


class ArithmeticReplay:
    def __init__(self, timeline: Timeline, modules: ModuleReplay) -> None:
        self.timeline, self.modules = timeline, modules
        #: Whether each function that has been met is one of those that may be replayed.
        self.applies_to: dict[Any, bool] = {}
        self._results: dict[Any, KeptResult] = {}
        self._written: dict[Any, float] = {}  # the work of each kind of call in place

    def call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make or replay one call of a step that is not computed whole."""
        applies = self.applies_to.get(function)
        if applies is None:
            applies = self.applies_to[function] = private.function_named(function) in _ARITHMETIC
        if not applies or not _is_heavy(args) or "out" in kwargs:
            return function(*args, **kwargs)
        signature = Signature(args, kwargs)
        if not signature.is_whole or not any(map(self._is_made_up, signature.tensors)):
            return function(*args, **kwargs)
        whole_numbers = tuple([setting for setting in signature.settings if not isinstance(setting, float)])
        key = function, signature.form, whole_numbers, torch.is_grad_enabled(), private.is_autocasting()
        if key in self._written:
            self.timeline.skip(self._written[key])
            return args[0]
        result = self._results.get(key)
        if result is None or self._has_new_labels(key, signature):
            return self._compute(key, function, args, kwargs, signature)
        self.timeline.skip(result.work)
        self.timeline.step.has_replayed = True
        weights = [each for each in signature.tensors if isinstance(each, torch.nn.Parameter) and each.requires_grad]
        return result.replay([each for each in signature.tensors if type(each) is torch.Tensor], weights)

    def _is_made_up(self, tensor: torch.Tensor) -> bool:
        if tensor.requires_grad or private.storage_id(tensor) in self.modules.lender.storages:
            return True
        return tensor.is_floating_point() and tensor.shape in self.modules.bodies.weight_shapes

    def _has_new_labels(self, key: Any, signature: Signature) -> bool:
        batch = self.timeline.step.batch
        if batch is not None and not batch.is_real:
            return False
        data = [(position, each) for position, each in enumerate(signature.tensors) if not self._is_made_up(each)]
        news = [self.modules.extremes.news((key, position), each) for position, each in data]  # each must be seen
        return any(news)

    def _compute(self, key: Any, function: Any, args: Any, kwargs: Any, signature: Signature) -> Any:
        result = function(*args, **kwargs)
        name, inputs = private.function_named(function), signature.tensors
        cost = work.of_call(name, inputs, tree.tensors(result) or inputs[:1])
        self.timeline.spend(cost)
        note_table(self.modules.extremes, name, inputs)
        self._has_new_labels(key, signature)
        if len(self._results) + len(self._written) >= _MOST_RESULTS:
            return result
        if name.endswith("_") or result is args[0]:
            if not torch.is_grad_enabled() or not any(each.requires_grad for each in inputs):  # it adds to no graph
                self._written[key] = cost
        elif is_all_floats_and_atoms(result):
            self._results[key] = KeptResult(result, cost, _VALUES, self.modules.lender, self.modules.gradients)
        return result


def _is_heavy(args: tuple[Any, ...]) -> bool:
    for argument in args[:3]:
        if isinstance(argument, torch.Tensor):
            if argument.numel() > SMALL:
                return True
        elif type(argument) in (list, tuple) and any(map(_is_large, argument)):
            return True
    return False


def _is_large(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > SMALL
