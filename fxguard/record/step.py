"""One step of a model: the only place that calls one, and the only place that runs its backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn

from ..contract.records import Case
from ..core import contents, private, tree
from ..core.tree import Inputs
from ..errors import describe
from ..isolate import machine, settings
from ..steps.stepper import LOSS, Stepped, Stepper


class Watcher:
    """Has a say in a step. This one watches nothing, and runs the usual backward."""

    def around_forward(self, inputs: Inputs) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def after_forward(self, output: Any) -> None:
        backward(output)

    def failed(self, error: BaseException, in_backward: bool) -> None:
        """See the model's error while its frames are alive. To keep it would keep their tensors too."""


class ForwardOnly(Watcher):
    def after_forward(self, output: Any) -> None:
        pass


class StepResult(NamedTuple):
    output: Any = None
    error: str = ""  # what the model raised


def take_step(model: nn.Module, inputs: Inputs, case: Case, watcher: Watcher) -> StepResult:
    """Call a copy that `Program` has made ready. An error of the machine's or of fxguard's own is raised."""
    settings.seed(case.seed)
    if isinstance(model, Stepper):
        model.step.expect(case.size)
    in_backward = False
    forcing = case.force() if case.force else contextlib.nullcontext()
    with machine.own_errors_raised(), forcing, contextlib.ExitStack() as watching:
        watching.enter_context(watcher.around_forward(inputs))  # before the `try`, since an error here is ours
        try:
            with watching:
                output = model(*inputs[0], **inputs[1])
            in_backward = True
            watcher.after_forward(output)
        except machine.failures() as error:
            watcher.failed(error, in_backward)
            machine.raise_unless_users(error)
            return StepResult(error=describe(error))
    return StepResult(output)


def lead_up(model: nn.Module, earlier: Iterable[Inputs], case: Case, watcher: Watcher | None = None) -> str:
    """Take the steps that come before a case's own. Returns the error of one that fails."""
    for size, inputs in zip(case.before, earlier, strict=True):
        if error := take_step(model, inputs, Case(size, seed=case.seed), watcher or Watcher()).error:
            return error
        nn.Module.zero_grad(model)
    return ""


def backward(output: Any) -> None:
    outputs, cotangents = starts_of_backward(output)
    if outputs:
        private.run_backward(outputs, cotangents)


def starts_of_backward(output: Any) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Return a step's loss, or else every output; and their gradients.

    Outputs get uneven ones, so that gradients through a normalisation do not cancel.
    """
    if isinstance(output, Stepped):
        losses = _losses(output)
        return losses, [torch.full_like(tensor, 1 / max(tensor.numel(), 1)) for tensor in losses]
    with machine.own_code():
        tensors = contents.results(output).values()
        live = [t for t in tensors if t.requires_grad and t.layout == torch.strided and not t.is_nested]
        return live, [cotangent(t) for t in live]


def _losses(stepped: Stepped) -> list[torch.Tensor]:
    """Return the tensors that a step's backward starts from.

    A loss of None skips the batch. Of several tensors, the single numbers are the losses if there are any.
    """
    if stepped[LOSS] is None or not stepped.needs_backward:
        return []
    live = [tensor for tensor in contents.results(stepped[LOSS]).values() if tensor.requires_grad]
    if not live:
        kind = (
            "tensor that no weight reaches" if tree.tensors(stepped[LOSS]) else f"Python {type(stepped[LOSS]).__name__}"
        )
        raise RuntimeError(f"the loss is a {kind}, so it has no backward")
    return [tensor for tensor in live if tensor.numel() == 1] or live


def backward_from_means(output: Any) -> None:
    """Run a backward that takes the memory that a real loss would."""
    if isinstance(output, Stepped):
        backward(output)
        return
    losses = [t.float().mean() for t in contents.results(output).values() if t.requires_grad]
    if losses:
        torch.stack(losses).sum().backward()


def cotangent(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    values = torch.arange(count, device=tensor.device, dtype=torch.float32).cos_().div_(max(count, 1) ** 0.5)
    return values.to(tensor.dtype).view(tensor.shape)
