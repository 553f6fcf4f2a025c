"""The guard for the Trainer of transformers."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
from torch import nn

from ..diagnose.job import Length
from ..errors import UsageError
from ..run.stepper import Caller, Step
from .guard import Guard, Task

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    raise ImportError("TrainerGuard needs transformers: pip install 'transformers[torch]'") from error

_NOT_STATE = ("model", "model_wrapped", "deepspeed", "train_dataset", "eval_dataset")
_STATE = (nn.Module, torch.Tensor, list, dict, set, FunctionType)


class TrainerGuard(Guard, TrainerCallback):  # type: ignore[misc]
    """Checks `compute_loss` on the run's own training and evaluation loaders, before the first step."""

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        for task in _tasks(trainer, kwargs["train_dataloader"]):
            self.protect(trainer.model, task)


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
    step, replicas = _LossOfTrainer(trainer), max(args.n_gpu, 1)
    steps = (state.max_steps - state.global_step) * args.gradient_accumulation_steps
    if steps <= 0:
        return
    yield Task("the training loader", loader, step, True, Length(None if state.global_step else steps, steps), replicas)
    if trainer.eval_dataset is not None and (args.eval_strategy != "no" or args.eval_on_start):
        for name in trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else [None]:
            label = "the evaluation loader" if name is None else f"the evaluation loader {name!r}"
            yield Task(label, trainer.get_eval_dataloader(name), step, False, Length(), replicas)


class _LossOfTrainer(Step):
    name = "compute_loss"

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer  # runs share it, and each gets its own copy of what a subclass may change
        self.own = {k: v for k, v in vars(trainer).items() if isinstance(v, _STATE) and k not in _NOT_STATE}

    def code(self, model: nn.Module, training: bool) -> Any:
        return type(self.trainer).compute_loss

    def __call__(self, model: nn.Module, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        batch, trainer = copy.copy(args[0]), copy.copy(self.trainer)  # `compute_loss` may take the labels out
        vars(trainer).update(self.own, model=model, model_wrapped=model, log=lambda *args, **kwargs: None)
        _, labels = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)
        is_shared = trainer.args.world_size > 1 or (model.training and trainer.args.gradient_accumulation_steps > 1)
        if is_shared and isinstance(labels, torch.Tensor):
            labels = labels.clamp(min=1)  # the count includes those of other batches
        with trainer.compute_loss_context_manager():
            return caller(functools.partial(trainer.compute_loss, num_items_in_batch=labels), model, batch)
