"""SyncBatchNorm on the CPU, for which torch has no kernel.

The ranks meet at the first such layer of each call of a model, computed or replayed. They share their statistics only
if all of them compute that call. The next backward compares how many layers each has run, in case one has taken another
branch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..no_gpu.machine import AbsentGpus
from ..replay.bodies import Body
from ..replay.modules import ModuleReplay
from ..replay.results import KeptResult
from .collectives import Collectives

Function = Callable[..., Any]
_NAME = "SyncBatchNorm"


class SyncNorms:
    def __init__(self, collectives: Collectives, modules: ModuleReplay, gpus: AbsentGpus) -> None:
        self.collectives, self.link, self.modules, self.gpus = collectives, collectives.link, modules, gpus
        self._call = -1  # the number of the model's call in which the ranks last met
        self._are_shared: dict[str, bool] = {}  # in that call, by the name of a group

    def before_replaying(self, body: Body, result: KeptResult) -> None:
        if result.sync_norms and self.link.applies():
            self._meet(body.sync_norms[0]["process_group"] or dist.group.WORLD, result.sync_norms)

    def _meet(self, group: Any, layers: int) -> bool:
        """Take note that so many layers run, and return whether their statistics are shared."""
        self.modules.sync_norms_run += layers
        self.link.norms_since_backward += layers * (group.size() == dist.get_world_size())
        if self._call != self.modules.outermost_calls:
            self._call, self._are_shared = self.modules.outermost_calls, {}
        if group.group_name not in self._are_shared:
            timeline = self.link.timeline
            go = self.link.meet(group, _NAME, is_real=timeline.step.is_computed)
            self._are_shared[group.group_name] = go.is_real_everywhere
            if not go.is_real_everywhere:
                timeline.skip_exchange()
        return self._are_shared[group.group_name]

    def forward(self, original: Function) -> Function:
        @functools.wraps(original)
        def forward(layer: nn.SyncBatchNorm, input: torch.Tensor) -> torch.Tensor:
            if not layer.training or not dist.is_initialized() or not self.gpus.are_absent:
                return original(layer, input)
            self.gpus.note_use()
            group = layer.process_group or dist.group.WORLD
            if not self.link.applies() or dist.get_world_size(group) == 1:
                return nn.BatchNorm1d.forward(layer, input)
            is_shared = self._meet(group, 1)
            return _normalised(layer, input, functools.partial(self._summed, group) if is_shared else None)

        return forward

    def _summed(self, group: Any, tensor: torch.Tensor, part: str) -> torch.Tensor:
        total = tensor.clone()
        self.link.meet(group, f"the {part} of {_NAME}", total.numel())
        self.collectives.add_up(group, total)
        return total


class _OverRanks(torch.autograd.Function):
    """A sum over the ranks, whose gradient is one too."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, summed: Function) -> torch.Tensor:
        ctx.summed = summed
        return summed(tensor, "forward")

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.summed(gradient, "backward"), None


def _normalised(layer: nn.SyncBatchNorm, x: torch.Tensor, summed: Function | None) -> torch.Tensor:
    """Return the layer's output. `summed` adds a tensor up over the ranks; with None, these rows stand for all."""
    axes, shape = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
    exact = x if x.dtype is torch.float64 else x.float()
    count = x.numel() // x.shape[1]
    own_mean = exact.sum(axes) / max(count, 1)
    own_squares = (exact - own_mean.view(shape)).square().sum(axes).double() + count * own_mean.double().square()
    sums = torch.stack([count * own_mean.double(), own_squares, torch.full_like(own_squares, count)])
    total, squares, counts = _OverRanks.apply(sums, summed) if summed else sums
    counts = counts.detach().clamp(min=1)
    mean = total / counts
    variance = (squares / counts - mean.square()).clamp(min=0)
    _track(layer, mean.detach(), variance.detach() * counts / (counts - 1).clamp(min=1))
    result = (exact - mean.to(exact).view(shape)) * (variance + layer.eps).rsqrt().to(exact).view(shape)
    if layer.weight is not None:
        result = result * layer.weight.view(shape)
    if layer.bias is not None:
        result = result + layer.bias.view(shape)
    return result.to(x.dtype)


def _track(layer: nn.SyncBatchNorm, mean: torch.Tensor, variance: torch.Tensor) -> None:
    if layer.running_mean is None or layer.running_var is None or layer.num_batches_tracked is None:
        return
    layer.num_batches_tracked.add_(1)
    share = 1 / layer.num_batches_tracked.item() if layer.momentum is None else layer.momentum
    layer.running_mean.lerp_(mean.to(layer.running_mean), share)
    layer.running_var.lerp_(variance.to(layer.running_var), share)
