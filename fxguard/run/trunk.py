"""The *trunk* of a model: tame layers that lie before all its other calls, and whose backward need not run each time.

A detector is run many times for what its heads do with their data, and most of each backward is its backbone's.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.multiprocessing.reductions import StorageWeakRef

from ..contract.records import Call, Role, Value
from ..core import private, tree
from ..repair import Site
from . import finite, step
from .weights import is_plain

# Ops whose backward takes every size that their forward takes, and has no pole where the forward is finite.
_TAME = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "embedding", "batch_norm", "group_norm",
    "layer_norm", "relu", "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "sigmoid", "tanh",
    "dropout", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "add", "add_", "sub", "mul",
    "mean", "cat", "view", "reshape", "flatten", "permute", "transpose", "contiguous", "expand", "unsqueeze", "chunk",
    "unbind", "__getitem__", "softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "_assert",
})  # fmt: skip
# Of those, the ones whose result may share its input's memory, perhaps at some sizes only.
_MAY_ALIAS = frozenset({
    "view", "reshape", "flatten", "permute", "transpose", "contiguous", "expand", "unsqueeze", "chunk", "unbind",
    "__getitem__", "dropout",
})  # fmt: skip


def has_tame_backward(call: Call) -> bool:
    return call.name in _TAME and not call.is_kernel and all(v.dtype != torch.float16 for v in call.outputs)


class NeedsWholeBackward(BaseException):
    """The run must start again. Not an Exception, so that it is not taken for the model's."""


class Trunk:
    """Follows one forward. `seen` are the sites whose backward has worked in an earlier run."""

    def __init__(self, seen: Collection[Site]) -> None:
        self.seen = seen
        self.is_intact = True  # nothing has happened that only the trunk's own backward could judge
        self._calls: set[Call] = set()
        self._edges: dict[Value, GradientEdge] = {}  # where the other calls' gradients end: at the trunk, or a weight
        self._storages: dict[int, StorageWeakRef] = {}  # that the trunk's backward may read; each keeps its id taken

    def follow(self, call: Call, tensors: Sequence[Tensor], make: Callable[[], Any]) -> Any:
        """Make a call, whose inputs are `tensors`."""
        inputs = list(zip(call.inputs, tensors, strict=True))
        self.is_intact = self.is_intact and all(_has_a_known_history(*each) for each in inputs)
        if not self.is_intact:
            return make()
        continues = self._continues(call, inputs)
        if not continues:
            self._note_edges(inputs)
        # The trunk may overwrite a tensor that it has just made, since it did so in the earlier run too.
        guarded = [tensor for value, tensor in inputs if not (continues and _has_memory_of_its_own(value))]
        versions = [(t, private.version(t)) for t in guarded if private.storage_id(t) in self._storages]
        result = make()
        self.is_intact &= all(private.version(tensor) == version for tensor, version in versions)
        if continues:
            self._add(call, [*tensors, *tree.tensors(result)])
        return result

    def run_backward_up_to_it(self, output: Any) -> None:
        """Raises NeedsWholeBackward if anything goes wrong, so that the fault is told as in any other run."""
        outputs, cotangents = step.starts_of_backward(output)
        if not outputs or not self._edges:
            return
        try:
            gradients = private.gradients_at(outputs, cotangents, list(self._edges.values()))
        except Exception:
            raise NeedsWholeBackward from None
        if not all(map(finite.is_finite, gradients)):
            raise NeedsWholeBackward

    def _add(self, call: Call, tensors: list[Tensor]) -> None:
        self._calls.add(call)
        for tensor in tensors:
            self._storages[private.storage_id(tensor)] = StorageWeakRef(private.storage_of(tensor))
            self.is_intact &= tensor.numel() > 0 and tensor.dtype != torch.float16  # a mean of nothing is NaN

    def _note_edges(self, inputs: list[tuple[Value, Tensor]]) -> None:
        for value, tensor in inputs:
            if value not in self._edges and tensor.requires_grad and (tensor.is_leaf or value.source in self._calls):
                self._edges[value] = get_gradient_edge(tensor)
                self.is_intact &= tensor.is_leaf or finite.is_finite(tensor)  # a backward is tame only if that is

    def _continues(self, call: Call, inputs: list[tuple[Value, Tensor]]) -> bool:
        if not has_tame_backward(call) or call.by_repair or call.site not in self.seen:
            return False
        trained = [value for value, tensor in inputs if tensor.requires_grad]
        if not trained or not all(value.role is Role.PARAMETER or value.source in self._calls for value in trained):
            return False
        return all(finite.is_finite(tensor) for _, tensor in inputs if not tensor.requires_grad)


def _has_memory_of_its_own(value: Value) -> bool:
    return value.source is not None and has_tame_backward(value.source) and value.source.name not in _MAY_ALIAS


def _has_a_known_history(value: Value, tensor: Tensor) -> bool:
    """Whether every call between the weights and this tensor was recorded, with its gradient."""
    if value.requires_grad is None or not is_plain(tensor) or not private.has_storage(tensor) or tensor.is_inference():
        return False
    return tensor.is_leaf or value.source is not None
