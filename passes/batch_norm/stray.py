"""Whether a single value's gradient should pass through a normalisation."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxguard.rules import runtime

#: A single value is stray if the layer saw a real batch within this many training calls.
MEMORY = 8
#: The ages of a layer whose calls nobody has counted: one that has just been repaired, and one that has been given a
#: state dict with no count in it. At the first single value, its buffers tell whether it has seen a real batch.
NEW, LOADED = -1, -2


def new_age(value: int = NEW) -> Tensor:
    """Counts single values since the last real batch.

    A tensor, since Dynamo would recompile for each value of an int; on the CPU, so that a real batch waits for no GPU.
    """
    with torch.inference_mode(False):  # it must serve in training too
        return torch.full((), value, dtype=torch.int64, device="cpu")


class Counting:
    """What the repairs that tell a stray value from the others share: their `age`, and how it is saved and copied."""

    gradient: str
    age: Tensor
    expects_batches = True  # False if every batch of the run gives the layer a single value
    history = ""  # for the reference alone: R for each real batch, s for each single value

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self.age.is_inference():  # it was copied or loaded in inference mode
            self.age = new_age(int(self.age))

    def progress(self) -> int:
        return int(self.age)

    def resume(self, progress: int | None) -> None:
        self.age.fill_(LOADED if progress is None else progress)

    def gated(self, x: Tensor, mean: Tensor, counter: Tensor | None, is_exact: bool = False) -> Tensor:
        """Count a single value, and `gate` it. The other arguments are those of `has_trained`."""
        if self.gradient == "auto" and not runtime.exporting() and not runtime.in_backward():
            # A checkpoint's recomputation repeats a call in backward, and must not count again.
            with runtime.outside_transforms():
                note_single_value(self.age, has_trained(self.age, mean, counter, is_exact) & self.expects_batches)
        return gate(x, self.age, self.gradient)

    def stops_in_reference(self, mean: Tensor, counter: Tensor | None) -> bool:
        """For a reference: note a single value, and say whether its gradient is stopped."""
        if not self.history and self.expects_batches and counter is not None and counter > 0 and mean.any():
            self.history = "R"
        is_stray = "R" in self.history[-MEMORY:]
        self.history += "s"
        return self.gradient == "stop" or (self.gradient == "auto" and is_stray)


def counter_of(layer: Any) -> Tensor | None:
    counter = getattr(layer, "num_batches_tracked", None)
    return counter if isinstance(counter, Tensor) else None


def has_trained(age: Tensor, mean: Tensor, counter: Tensor | None, is_exact: bool) -> Tensor:
    """Whether a layer's running mean and its `num_batches_tracked` show that it has seen a real batch.

    `is_exact` says that the counter is known to count real batches. Without such a one, a mean that is not zero is
    enough if it comes from a checkpoint. Otherwise it may be how the layer starts.
    """
    if mean.is_meta or not (torch.compiler.is_compiling() or runtime.has_storage(mean)):
        return torch.zeros_like(age, dtype=torch.bool)
    has_moved = mean.any().cpu()
    if counter is None:
        return has_moved & (age == LOADED)
    has_counted = (counter > 0).any().cpu()
    return has_moved & (has_counted if is_exact else has_counted | (age == LOADED))


def note_single_value(age: Tensor, is_trained: Tensor) -> None:
    """An age that is not known starts from 0 in a layer that has trained, and otherwise from `MEMORY`."""
    age.copy_(torch.where(age < 0, MEMORY * ~is_trained, age) + 1)


def note_real_batch(age: Tensor) -> None:
    if not runtime.in_backward() and not runtime.exporting():
        with runtime.outside_transforms():
            age.zero_()


def gate(x: Tensor, age: Tensor, gradient: str) -> Tensor:
    """`x` itself, with its gradient let through or replaced by zeros.

    Zeros rather than `detach`, or DistributedDataParallel would find unused parameters.
    """
    if gradient == "pass" or (gradient == "auto" and runtime.exporting()):  # an export keeps no count
        return x
    if gradient == "stop":
        return x.detach() + (x - x.detach()) * 0
    if not x.requires_grad:
        return x
    passes = age > MEMORY
    constant = x.detach()
    return constant + (x - constant) * (passes if passes.device.type == "cpu" else passes.to(x.device))
