"""Whether a single value's gradient should pass through a normalisation."""

from __future__ import annotations

import torch

from fxguard.rules import runtime

#: A single value is stray if the layer saw a real batch within this many training calls.
MEMORY = 8


def new_age() -> torch.Tensor:
    """Counts single values since the last real batch.

    A tensor, since Dynamo would recompile for each value of an int; on the CPU, so that no use of it waits for a GPU.
    """
    return torch.full((), MEMORY, dtype=torch.int64, device="cpu")


def note_real_batch(age: torch.Tensor) -> None:
    if not runtime.in_backward() and not runtime.exporting():
        with runtime.outside_transforms():
            age.zero_()


def gate(x: torch.Tensor, age: torch.Tensor, gradient: str) -> torch.Tensor:
    """`x` itself, with its gradient let through or replaced by zeros.

    Zeros rather than `detach`, or DistributedDataParallel would find unused parameters.
    """
    if gradient == "pass" or (gradient == "auto" and runtime.exporting()):  # an export keeps no count
        return x
    if gradient == "stop":
        return x.detach() + (x - x.detach()) * 0
    if not runtime.in_backward():  # a checkpoint's recomputation repeats a call, and must not count again
        with runtime.outside_transforms():
            age.add_(1)
    if not x.requires_grad:
        return x
    passes = age > MEMORY
    constant = x.detach()
    return constant + (x - constant) * (passes if passes.device.type == "cpu" else passes.to(x.device))
