"""The steps that `loss` and `step` ask for."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import nn

from ..errors import UsageError, UsageTypeError
from ..isolate.copier import Copier
from ..repair import Function
from .replicas import Spread
from .stepper import Caller, Step, Stepper


class LossStep(Step):
    """`loss(model(*batch[:-1]), batch[-1])`."""

    name = "the loss"

    def __init__(self, model: nn.Module, loss: Function) -> None:
        self.loss = _Callee.of(model, loss)

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        output = model(*args[:-1], **kwargs)
        return caller(self.loss.on(model), output, args[-1])

    def code(self, model: nn.Module, training: bool) -> Any:
        loss = self.loss.on(model)
        return type(loss).forward if isinstance(loss, nn.Module) else loss


class FunctionStep(Step):
    """`step(model, batch)`."""

    def __init__(self, model: nn.Module, step: Function) -> None:
        name = getattr(step, "__name__", "")
        is_method = isinstance(step, FunctionType) and inspect.getattr_static(type(model), name, None) is step
        self.method = name if is_method else ""  # as in `step=Net.training_step`
        self.step = _Callee.of(model, step)

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        if self.method:
            return getattr(model, self.method)(*args)
        return caller(self.step.on(model), model, *args)

    def code(self, model: nn.Module, training: bool) -> Any:
        return self.step.on(model)


@dataclass
class _Callee:
    """A function or module. A part of the model is looked up anew in each run, since only then has it its repairs."""

    itself: Any = None
    path: str = ""  # of the module that it is, or that it is a method of
    method: str = ""

    @staticmethod
    def of(model: nn.Module, callee: Any) -> _Callee:
        paths = {id(module): path for path, module in model.named_modules()}
        if id(callee) in paths:
            return _Callee(path=paths[id(callee)])
        if isinstance(callee, MethodType) and id(callee.__self__) in paths:
            return _Callee(path=paths[id(callee.__self__)], method=callee.__name__)
        return _Callee(callee)

    def on(self, model: nn.Module) -> Any:
        if self.itself is not None:
            return self.itself
        found: Any = model
        for name in filter(None, (*self.path.split("."), self.method)):
            found = getattr(found, name)
        return found


def require_usable(loss: Any, step: Any) -> None:
    if loss is not None and step is not None:
        raise UsageError("loss and step are two ways to say one thing: pass only step, and call the loss inside it")
    for name, function, parameters in (("loss", loss, "output, target"), ("step", step, "model, batch")):
        if function is None:
            continue
        if isinstance(function, type):
            raise UsageTypeError(f"{name} is the class {function.__name__}: pass an instance, {function.__name__}()")
        if not callable(function):
            raise UsageTypeError(f"{name} must be a function of ({parameters}), got {type(function).__name__}")
        try:
            inspect.signature(function, follow_wrapped=False).bind(None, None)
        except TypeError as error:
            raise UsageTypeError(f"{name} is called with ({parameters}), which it does not take: {error}") from None
        except ValueError:  # compiled functions do not say what they take
            pass


def step_of(model: nn.Module, loss: Any, step: Any) -> Step | None:
    if loss is not None:
        return LossStep(model, loss)
    return None if step is None else FunctionStep(model, step)


def stepper_of(model: nn.Module, step: Step, spread: Spread | None) -> Stepper:
    reached = _reached_beside(model, step)
    stepper = Stepper(model, step, _outermost_modules(model, reached), spread)
    scalers = [value for value in reached if issubclass(type(value), torch.amp.GradScaler)]
    stepper.scales_gradients = any(scaler.is_enabled() for scaler in scalers)
    return stepper


def _reached_beside(model: nn.Module, step: Step) -> list[Any]:
    copier = Copier(lambda tensor: tensor)
    for module in model.modules():
        copier.share(module)
    copier.copy(step)
    own = set(map(id, model.modules()))
    reached = [value for value in copier.originals() if id(value) not in own]
    copier.release()
    return reached


def _outermost_modules(model: nn.Module, values: list[Any]) -> dict[str, nn.Module]:
    """Return the modules among these values that no other holds, such as a criterion, named by their classes."""
    reached = [value for value in values if issubclass(type(value), nn.Module)]
    reached = [module for module in reached if all(inner is not model for inner in module.modules())]
    held = {id(inner) for module in reached for inner in module.modules() if inner is not module}
    found: dict[str, nn.Module] = {}
    for module in reached:
        if id(module) not in held:
            name = type(module).__name__
            found[f"{name}_{len(found)}" if name in found or hasattr(Caller, name) else name] = module
    return found
