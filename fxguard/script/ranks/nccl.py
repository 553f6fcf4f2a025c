"""Have gloo take what NCCL takes. NCCL counts a tensor's elements, where gloo compares its shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_OF_TWO_TENSORS = ("all_gather_single", "_allgather_base", "reduce_scatter_single", "_reduce_scatter_base")


def flattened(name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the arguments of a collective that gathers into one tensor, or scatters from one, with flat views."""
    if name not in _OF_TWO_TENSORS or not all(tensor.is_contiguous() for tensor in args[:2]):
        return args
    return (*(tensor.detach().view(-1) for tensor in args[:2]), *args[2:])


def gathers_unlike_shapes(group: Any, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> bool:
    """Whether this is an `all_gather` that is right for NCCL, and that gloo would refuse."""
    if len(inputs) != 1 or len(outputs) != group.size() or outputs[group.rank()].numel() != inputs[0].numel():
        return False
    return any(output.shape != inputs[0].shape for output in outputs)


@torch.no_grad()
def gather_by_padding(original: Callable[..., Any], group: Any, outputs: list[torch.Tensor], own: torch.Tensor) -> Any:
    """Gather with `original`, which is ProcessGroup's method, and return its finished work."""
    sent = own.new_zeros(max(output.numel() for output in outputs))
    sent[: own.numel()] = own.flatten()
    received = [torch.empty_like(sent) for _ in outputs]
    work = original(group, [received], [sent])
    work.wait()
    for output, padded in zip(outputs, received, strict=True):
        output.copy_(padded[: output.numel()].view(output.shape))
    return work
