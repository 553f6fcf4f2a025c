"""One step of a model: the only place that calls one, and the only place that runs its backward."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import torch
from torch import nn

from ..contract.records import Case
from ..core import contents, private
from ..core.tree import Inputs
from ..errors import describe
from . import machine, settings


class Watcher:
    """Has a say in a step. This one watches nothing, and runs the usual backward."""

    def around_forward(self, inputs: Inputs) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def after_forward(self, output: Any) -> None:
        backward(output)

    def failed(self, error: Exception, in_backward: bool) -> None:
        """See the model's error while its frames are alive. To keep it would keep their tensors too."""


class ForwardOnly(Watcher):
    def after_forward(self, output: Any) -> None:
        pass


class Outcome(NamedTuple):
    output: Any = None
    error: str = ""  # what the model raised


def take_step(model: nn.Module, inputs: Inputs, case: Case, watcher: Watcher) -> Outcome:
    """Call a copy that `Program` has made ready. An error of the machine's or of fxguard's own is raised."""
    settings.seed(case.seed)
    in_backward = False
    forcing = case.force() if case.force else contextlib.nullcontext()
    with machine.own_errors_raised(), forcing, contextlib.ExitStack() as watching:
        watching.enter_context(watcher.around_forward(inputs))  # before the `try`, since an error here is ours
        try:
            with watching:
                output = model(*inputs[0], **inputs[1])
            in_backward = True
            watcher.after_forward(output)
        except Exception as error:
            watcher.failed(error, in_backward)
            machine.raise_if_machines(error)
            return Outcome(error=describe(error))
    return Outcome(output)


def backward(output: Any) -> None:
    """Backward from every output, with uneven weights so that gradients through a normalisation do not cancel."""
    with machine.own_code():
        tensors = contents.results(output).values()
        live = [t for t in tensors if t.requires_grad and t.layout == torch.strided and not t.is_nested]
        weights = [cotangent(t) for t in live]
    if live:
        private.run_backward(live, weights)


def backward_from_means(output: Any) -> None:
    """Backward that takes the memory that a real loss would."""
    losses = [t.float().mean() for t in contents.results(output).values() if t.requires_grad]
    if losses:
        torch.stack(losses).sum().backward()


def cotangent(tensor: torch.Tensor) -> torch.Tensor:
    count = tensor.numel()
    values = torch.arange(count, device=tensor.device, dtype=torch.float32).cos_().div_(max(count, 1) ** 0.5)
    return values.to(tensor.dtype).view(tensor.shape)
