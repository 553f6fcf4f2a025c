"""Let a step that runs its own backward and optimizer go on, in a run on fake tensors.

Nothing after the backward can depend on the batch by way of the weights' gradients, whose shapes are the weights' own.
So each weight gets a fake gradient, the optimizers skip their updates, and the rest of the step is recorded as
usual. The backward itself is run for real on each path, as for any other step.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ..contract.records import Call, Role, Trace, Value
from ..core import private
from ..core.formula import Dim
from ..isolate import sandbox
from ..steps.stepper import Stepper
from .recorder import NeedsData


def stand_in_for_backward(call: Call, original: nn.Module, copy: nn.Module, fakes: private.Fakes) -> None:
    """Leave the fake `copy` of a model as a backward would. Raises NeedsData unless it starts from one number."""
    is_one_number = len(call.inputs) == 1 and all(n == 1 and not isinstance(n, Dim) for n in call.inputs[0].shape)
    if not is_one_number:
        raise NeedsData(f"it runs a backward from more than one number (at {call.location})")
    trained = {name for name, weight in original.named_parameters() if weight.requires_grad}
    for name, weight in copy.named_parameters():
        if name in trained:
            weight.grad = fakes.alias(weight)
    skip_updates()  # of any optimizer that the step has made or reached since it began
    if isinstance(copy, Stepper):
        copy.gradients.add(None)


def skip_updates() -> None:
    """Keep this run's optimizers from stepping. Adam reads its count of steps, which a fake tensor lacks."""
    for optimizer in sandbox.own_optimizers():
        vars(optimizer)["step"] = _step_without_update


def _step_without_update(closure: Callable[[], Any] | None = None, **_: Any) -> Any:
    return closure() if closure else None


def calls_on_weights_alone(trace: Trace) -> set[Call]:
    """Return the calls after a step's own backward that no input reaches, such as those of its optimizer."""
    found: set[Call] = set()
    from_inputs: set[Value] = set()
    is_after_backward = False
    for call in trace.calls:
        if any(value.role is Role.INPUT or value in from_inputs for value in call.inputs):
            from_inputs.update(call.outputs)
        elif is_after_backward:
            found.add(call)
        is_after_backward |= call.name == "backward"
    return found
