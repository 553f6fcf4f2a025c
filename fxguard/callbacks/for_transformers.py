"""The guard for the Trainer of transformers."""

from __future__ import annotations

import copy
import functools
import inspect
import warnings
from collections.abc import Iterator
from dataclasses import replace
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..core.code import is_users_module
from ..engine.loop import Length, Loop
from ..errors import UsageError
from ..isolate import sandbox
from ..isolate.names import usage_of
from ..steps.moves import Move
from ..steps.stepper import Caller, TrainersStep
from .guard import Guard

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("TrainerGuard needs transformers: pip install 'transformers[torch]'") from error

#: Those of Trainer's own attributes in which a loss may keep state between steps.
_CHANGED_BY_A_LOSS = frozenset({"compute_loss_func", "label_smoother", "state", "control"})
_REAL = "_fxguard_real"
_PREPARING = ("_prepare_inputs", "_prepare_input")  # the methods that get a batch ready for `compute_loss`


class TrainerGuard(Guard, TrainerCallback):  # type: ignore[misc]
    """Checks `compute_loss` and `prediction_step` on the run's own loaders, before the first step."""

    _is_new_epoch = _has_checked_evaluation = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if _has_own_training_step(trainer) and state.is_world_process_zero:
            message = f"fxguard checks compute_loss, and not what {type(trainer).__name__}.training_step adds to it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.forget_layers()
        self._has_checked_evaluation = False
        if args.eval_on_start:
            self._protect_evaluation(is_early=True)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_new_epoch = True  # the check waits for the first step, since a later callback may yet change the model

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        is_new_epoch, self._is_new_epoch = self._is_new_epoch, False
        if not is_new_epoch:
            return
        trainer = _calling_trainer()
        if self.trains_other_layers(trainer.model, goes_by_modes=False):  # the trainer sets those at each step
            self.protect(_training(trainer, kwargs["train_dataloader"]))
            self._protect_evaluation(is_early=True)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_evaluate:
            self._protect_evaluation(is_early=False)

    on_epoch_end = on_step_end

    def _protect_evaluation(self, is_early: bool) -> None:
        if not self._has_checked_evaluation:
            trainer = _calling_trainer()
            done = [self.protect(loop, is_early) for loop in _evaluations(trainer)]
            self._has_checked_evaluation = all(done)


def _has_own_training_step(trainer: Any) -> bool:
    return type(trainer).training_step is not Trainer.training_step


def _calling_trainer() -> Any:
    """Return the trainer that is calling the guard.

    A callback is given the model and the loader, but not the trainer, which holds the loss.
    """
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise UsageError("TrainerGuard was not called by a Trainer: pass it as Trainer(..., callbacks=[TrainerGuard()])")


def _training(trainer: Any, loader: Any) -> Loop:
    args, state, step = trainer.args, trainer.state, _StepOfTrainer(trainer)
    step.is_within_an_epoch = bool((state.epoch or 0) % 1)
    steps = max(state.max_steps - state.global_step, 1) * args.gradient_accumulation_steps
    length = Length(None if state.global_step else steps, steps)
    return Loop(
        trainer.model,
        loader,
        step,
        training=True,
        replicas=max(args.n_gpu, 1),
        length=length,
        name="the training loader",
    )


def _evaluations(trainer: Any) -> Iterator[Loop]:
    args, step = trainer.args, _StepOfTrainer(trainer)
    if trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start):
        for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            label = "the evaluation loader" if name is None else f"the evaluation loader {name!r}"
            loader = trainer.get_eval_dataloader(name)
            loop = Loop(trainer.model, loader, step, training=False, replicas=max(args.n_gpu, 1), name=label)
            yield replace(loop, others=lambda: _evaluations(trainer))  # training has a batch size of its own


class _StepOfTrainer(TrainersStep):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer  # runs only read it, and each has its own copy of what a subclass keeps there
        self.own = _own_state(trainer)

    def describe(self, training: bool) -> str:
        return "compute_loss" if training else "prediction_step"

    def code(self, model: nn.Module, training: bool) -> Any:
        return getattr(type(self.trainer), self.describe(training))

    def set_mode(self, model: nn.Module, training: bool) -> None:
        model.train(training)  # as the trainer does at each step, which leaves no layer frozen

    def move(self, model: nn.Module) -> Move:
        return Move.ALL

    def left_out(self, model: nn.Module) -> list[str]:
        parts = ["callbacks other than on_step_begin", "code that waits for a later global_step"]
        if _has_own_training_step(self.trainer):
            parts.append("the trainer's own training_step")
        return parts

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        batch = copy.copy(args[0])  # `compute_loss` may take the labels out
        trainer = _runs_own(self.trainer, {**self.own, "model": model, "model_wrapped": model, "log": _log_nothing})
        if model.training and any(map(_begins_steps, self.trainer.callback_handler.callbacks)):
            trainer.callback_handler.on_step_begin(trainer.args, trainer.state, trainer.control)
        try:
            return (_training_loss if model.training else _evaluation_loss)(trainer, model, caller, batch)
        finally:
            self.own.update(_own_state(trainer))


def _runs_own(real: Any, state: dict[str, Any]) -> Any:
    """Return a trainer with this state.

    Each of its other attributes is the run's copy, made when it is first asked for.
    """
    cls: Any = type(real)
    trainer: Any = object.__new__(_copying_class(cls))
    shadowed = {name: value for name, value in vars(real).items() if hasattr(cls, name)}
    vars(trainer).update({**shadowed, **state, _REAL: real})
    return trainer


@functools.cache
def _copying_class(cls: type) -> type:
    def copy_of(trainer: Any, name: str) -> Any:
        real, copier = vars(trainer)[_REAL], sandbox.current_copier()
        if name not in vars(real):
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        if name == "callback_handler":  # the library's callbacks report and save
            every = real.callback_handler.callbacks
            copier.replace(every, [copier.later(callback, "callback") for callback in filter(_is_users, every)])
        return copier.later(vars(real)[name], f"trainer.{name}")

    return type(cls.__name__, (cls,), {"__getattr__": copy_of, "__module__": cls.__module__})


def _is_users(callback: Any) -> bool:
    return is_users_module(type(callback).__module__) and not isinstance(callback, Guard)


def _begins_steps(callback: Any) -> bool:
    return _is_users(callback) and type(callback).on_step_begin is not TrainerCallback.on_step_begin


def _training_loss(trainer: Any, model: nn.Module, caller: Caller, batch: Any) -> Any:
    _, labels = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
    is_shared = trainer.args.world_size > 1 or trainer.args.gradient_accumulation_steps > 1
    if is_shared and isinstance(labels, torch.Tensor):
        labels = labels.clamp(min=1)  # the count includes those of other batches
    if any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in _PREPARING):
        batch = getattr(trainer, _PREPARING[0])(batch)  # Trainer's own would only move what is there already
    with trainer.compute_loss_context_manager():
        return caller(functools.partial(trainer.compute_loss, num_items_in_batch=labels), model, batch)


def _evaluation_loss(trainer: Any, model: nn.Module, caller: Caller, batch: Any) -> Any:
    """Return the loss of the trainer's `prediction_step`.

    With only the loss asked for, a Seq2SeqTrainer generates nothing.
    """
    return caller(functools.partial(trainer.prediction_step, prediction_loss_only=True), model, batch)[0]


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _own_state(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(trainer).items() if name not in _machinery() and name != _REAL}


@functools.cache
def _machinery() -> frozenset[str]:
    """Return the attributes that Trainer's own code sets, such as its data sets and its optimizer."""
    methods = [inspect.unwrap(value) for value in vars(Trainer).values() if isinstance(value, FunctionType)]
    assigned = {name for method in methods for name in usage_of(method.__code__).assigned_attributes}
    return frozenset(assigned - _CHANGED_BY_A_LOSS)
