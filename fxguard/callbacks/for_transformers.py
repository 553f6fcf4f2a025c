"""The guard for the Trainer of transformers."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..diagnose.job import Length
from ..errors import UsageError
from ..run.names import usage_of
from ..run.placement import Move
from ..run.stepper import Caller, TrainersStep
from .guard import Guard, Task

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("TrainerGuard needs transformers: pip install 'transformers[torch]'") from error

#: Those of Trainer's own attributes that a loss may write to.
_CHANGED_BY_A_LOSS = frozenset({
    "compute_loss_func", "label_smoother", "state", "control", "accelerator", "optimizer", "lr_scheduler",
})  # fmt: skip
_PREPARING = ("_prepare_inputs", "_prepare_input")  # the methods that get a batch ready for `compute_loss`


class TrainerGuard(Guard, TrainerCallback):  # type: ignore[misc]
    """Checks `compute_loss` and `prediction_step` on the run's own loaders, before the first step."""

    _is_new_epoch = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if _has_own_training_step(trainer) and state.is_world_process_zero:
            message = f"fxguard checks compute_loss, and not what {type(trainer).__name__}.training_step adds to it"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        self.forget_layers()
        self._protect_if_new(trainer, kwargs["train_dataloader"], with_evaluation=True)

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_new_epoch = True  # a later callback may yet unfreeze a layer

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._is_new_epoch:
            self._is_new_epoch = False
            self._protect_if_new(_calling_trainer(), kwargs["train_dataloader"], with_evaluation=False)

    def _protect_if_new(self, trainer: Any, loader: Any, with_evaluation: bool) -> None:
        if self.trains_other_layers(trainer.model, goes_by_modes=False):  # the trainer sets those at each step
            for task in itertools.islice(_tasks(trainer, loader), None if with_evaluation else 1):
                self.protect(trainer.model, task)


def _has_own_training_step(trainer: Any) -> bool:
    return type(trainer).training_step is not Trainer.training_step


def _calling_trainer() -> Any:
    """A callback is given the model and the loader, but not the trainer, which holds the loss."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise UsageError("TrainerGuard was not called by a Trainer: pass it as Trainer(..., callbacks=[TrainerGuard()])")


def _tasks(trainer: Any, loader: Any) -> Iterator[Task]:
    args, state = trainer.args, trainer.state
    step, replicas = _StepOfTrainer(trainer), max(args.n_gpu, 1)
    step.is_within_an_epoch = bool((state.epoch or 0) % 1)
    steps = (state.max_steps - state.global_step) * args.gradient_accumulation_steps
    if steps <= 0:
        return
    yield Task("the training loader", loader, step, True, Length(None if state.global_step else steps, steps), replicas)
    if trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start):
        for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            label = "the evaluation loader" if name is None else f"the evaluation loader {name!r}"
            yield Task(label, trainer.get_eval_dataloader(name), step, False, Length(), replicas)


class _StepOfTrainer(TrainersStep):
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer  # runs share it, and each has its own copy of what a subclass keeps there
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
        parts = ["callbacks", "code that waits for a later global_step"]
        if _has_own_training_step(self.trainer):
            parts.append("the trainer's own training_step")
        return parts

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        batch, trainer = copy.copy(args[0]), copy.copy(self.trainer)  # `compute_loss` may take the labels out
        vars(trainer).update(self.own, model=model, model_wrapped=model, log=_log_nothing)
        try:
            return (_training_loss if model.training else _evaluation_loss)(trainer, model, caller, batch)
        finally:
            self.own.update(_own_state(trainer))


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
    """With only the loss asked for, a Seq2SeqTrainer generates nothing."""
    return caller(functools.partial(trainer.prediction_step, prediction_loss_only=True), model, batch)[0]


def _log_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _own_state(trainer: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(trainer).items() if name not in _machinery()}


@functools.cache
def _machinery() -> frozenset[str]:
    """The attributes that Trainer's own code sets, such as its data sets and its optimizer."""
    methods = [inspect.unwrap(value) for value in vars(Trainer).values() if isinstance(value, FunctionType)]
    assigned = {name for method in methods for name in usage_of(method.__code__).assigned_attributes}
    return frozenset(assigned - _CHANGED_BY_A_LOSS)
