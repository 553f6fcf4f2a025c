"""Hand out a call's result again, with a backward that costs next to nothing and still leaves gradients."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...core import tree
from .kept import KeptTensor, KeptTree, Lender

_MADE_UP = 2**-10  # a gradient of zero would give some scripts a division by its norm


class Gradients:
    """Keeps each weight's last real gradient, which a replayed backward gives it again."""

    def __init__(self) -> None:
        self.kept: dict[int, torch.Tensor] = {}  # by the weight's id
        self.are_wanted = False  # `torch.autograd.grad` runs a backward too, and that leaves none
        self.owed_zeros: dict[int, Callable[[], None]] = {}  # the calls of `zero_grad` that have been put off

    def write_owed_zeros(self) -> None:
        while self.owed_zeros:
            _, original = self.owed_zeros.popitem()
            original()

    def remember(self, weights: Sequence[torch.Tensor]) -> None:
        for weight in weights:
            if weight.grad is not None:
                self._keep(weight, weight.grad.detach())

    def _keep(self, weight: torch.Tensor, gradient: torch.Tensor) -> None:
        if id(weight) not in self.kept:
            weakref.finalize(weight, self.kept.pop, id(weight), None).atexit = False
        self.kept[id(weight)] = gradient

    def of(self, weight: torch.Tensor) -> torch.Tensor:
        gradient = self.kept.get(id(weight))
        if gradient is None or not _fits(gradient, weight):
            self._keep(weight, torch.full_like(weight, _MADE_UP, requires_grad=False))
        return self.kept[id(weight)]

    def give(self, weights: Sequence[torch.Tensor]) -> None:
        """A weight that real backwards have left out is left out here too, unless they have reached none of these."""
        kept, is_any_known = self.kept, False
        for weight in weights:
            gradient = kept.get(id(weight))
            if gradient is None:
                continue
            is_any_known = True
            if weight.grad is None:
                try:
                    weight.grad = gradient
                except RuntimeError:  # the weight has been moved or cast since
                    weight.grad = self.of(weight)
        for weight in () if is_any_known else weights:
            if weight.grad is None:
                weight.grad = self.of(weight)


def _fits(gradient: torch.Tensor, weight: torch.Tensor) -> bool:
    return (gradient.shape, gradient.dtype, gradient.device) == (weight.shape, weight.dtype, weight.device)


class KeptResult:
    """What one call returned, and the work that it took."""

    def __init__(self, result: Any, work: float, most: int, lender: Lender, gradients: Gradients) -> None:
        """`most` is the number of each tensor's values that is kept."""
        self.tree = KeptTree(result, lambda tensor: KeptTensor(tensor, most, lender))
        self.live = [index for index, tensor in enumerate(tree.tensors(result)) if tensor.requires_grad]
        self.work, self.gradients = work, gradients
        self.sync_norms = 0  # the calls of SyncBatchNorm in it that span ranks
        self.reach: list[set[int]] = []  # for each live tensor, the ids of the weights that it comes from, if known

    def replay(self, inputs: Sequence[torch.Tensor], weights: Sequence[torch.Tensor]) -> Any:
        """`weights` are those that a backward gives gradients."""
        tensors = [kept.fresh() for kept in self.tree.tensors]
        if self.live:
            needing = [tensor for tensor in inputs if tensor.requires_grad]
            joined = _Replayed.apply([tensors[i] for i in self.live], weights, self.gradients, _ANCHOR, *needing)
            joined[0].grad_fn.reach = self.reach
            for index, tensor in zip(self.live, joined, strict=True):
                tensors[index] = tensor
        return self.tree.build(iter(tensors))


class _Replayed(torch.autograd.Function):
    """Joins results to the graph. The weights are no inputs, since autograd would spend microseconds on each."""

    @staticmethod
    def forward(ctx: Any, results: Any, weights: Any, gradients: Gradients, anchor: Any, *inputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.weights, ctx.gradients = weights, gradients
        ctx.inputs = [(tensor.shape, tensor.dtype, tensor.device) for tensor in inputs]
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        if ctx.gradients.are_wanted:
            ctx.gradients.give(ctx.weights)
        made = [
            torch.full((), _MADE_UP, dtype=dtype, device=device).expand(shape) for shape, dtype, device in ctx.inputs
        ]
        if made and torch.is_grad_enabled():  # for a penalty on the gradient, which has a backward of its own
            made = _Replayed.apply([each.clone() for each in made], ctx.weights, ctx.gradients, _ANCHOR)
        return None, None, None, None, *made


#: An input that needs a gradient, so that the results need one although the call's own inputs may not.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
