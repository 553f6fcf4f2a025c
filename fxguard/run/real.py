"""Run a model on real tensors, and record it."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from ..contract.records import Call, CallKey, Case, Trace
from ..core import tree
from ..core.tree import Inputs
from . import finite, machine, settings, step
from .program import Program
from .recorder import Recorder
from .weights import Weights

#: The real arguments of a run's kernel calls.
Samples = dict[CallKey, Inputs]

# Ops whose backward takes every size that their forward takes, and has no pole where the forward is finite.
_TAME = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "embedding", "batch_norm", "group_norm",
    "layer_norm", "relu", "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "sigmoid", "tanh",
    "dropout", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "add", "add_", "sub", "mul",
    "mean", "cat", "view", "reshape", "flatten", "permute", "transpose", "contiguous", "expand", "unsqueeze", "chunk",
    "unbind", "__getitem__", "softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "_assert",
})  # fmt: skip


def run_real(
    program: Program,
    case: Case,
    *,
    samples: Samples | None = None,
    brief: bool = False,
    is_bad: Callable[[torch.Tensor], torch.Tensor] | None = None,
) -> Trace:
    """With `samples`, which it fills, the run is thorough: it also looks for compiled code, and keeps its masks.

    A brief run skips a long backward that can show nothing which the backward at another size would not. `is_bad`
    marks the calls that make such values.
    """
    program.announce(case.size)

    def record(model: nn.Module, inputs: Inputs, weights: Weights) -> Trace:
        recorder = _RealRecorder(program, model, case, brief)
        recorder.samples, recorder.watch_extensions = samples, samples is not None
        recorder.is_bad, recorder.weights = is_bad, weights
        recorder.needs_data = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
        output, error = step.take_step(model, inputs, case, recorder)
        if error:
            return recorder.trace()
        non_finite = finite.non_finite(model, output, program.model)
        stored_nans = recorder.abstract(finite.stored_nans(model)) if any(non_finite.values()) else ()
        dense = [t for t in tree.tensors(output) if t.layout == torch.strided and not t.is_nested]
        digest = [_digest(t, program.policy.digest_values) for t in dense]
        return recorder.trace(non_finite=non_finite, stored_nans=stored_nans, digest=digest)

    return program.execute(case, record)


class _RealRecorder(Recorder):
    def __init__(self, program: Program, model: nn.Module, case: Case, brief: bool) -> None:
        super().__init__(program, model, case)
        self.brief = brief
        settings.seed(case.seed)
        self.draws = _python_draws()

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        with machine.own_code():
            self.drew_in_python = self.draws != _python_draws()
            is_long = self.bytes > self.policy.skipped_backward_bytes
            self.skipped_backward = self.brief and is_long and all(map(_has_tame_backward, self.calls))
        if not self.skipped_backward:
            with self.profiling():
                step.backward(output)


def _python_draws() -> Any:
    """Changes when Python's or numpy's generator is used."""
    return random.getstate(), np.random.get_state(legacy=False)["state"]["pos"]


def _has_tame_backward(call: Call) -> bool:
    return call.name in _TAME and not call.is_kernel and all(v.dtype != torch.float16 for v in call.outputs)


def _digest(tensor: torch.Tensor, most: int) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // most + 1].cpu().clone()
