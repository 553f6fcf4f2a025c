"""The guard for Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import importlib
import importlib.util
import math
import sys
from typing import Any

from ..diagnose.job import Length
from ..run.lightning import LightningStep, modes_with_a_step
from ..run.quiet_trainer import PACKAGES
from .guard import Guard, Task


def _callback_classes() -> list[type]:
    """Of the packages that are in use, or else of all that are installed. Each has a Callback of its own."""
    installed = (name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0]))
    names = [name for name in PACKAGES if name in sys.modules] or list(installed)
    if not names:
        raise ImportError("LightningGuard needs Lightning: pip install lightning")
    return [importlib.import_module(name).Callback for name in names]


class LightningGuard(Guard, *_callback_classes()):  # type: ignore[misc]
    """Checks `training_step` and `validation_step` on the run's own loaders, before the first step of each.

    That is as late as can be, so that a checkpoint is loaded and the module's own hooks have set it up.
    """

    _has_checked_training = _has_checked_validation = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._has_checked_training = self._has_checked_validation = False

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        every = trainer.reload_dataloaders_every_n_epochs
        if every and trainer.current_epoch and trainer.current_epoch % every == 0:
            self._has_checked_training = self._has_checked_validation = False

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        if self._has_checked_training:
            return
        self._has_checked_training = self.protect(pl_module, _training(trainer))
        if trainer.enable_validation and trainer.val_dataloaders is not None:
            self._protect_validation(trainer, pl_module, is_last_chance=False)  # it may need hooks that have yet to run

    def on_validation_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._protect_validation(trainer, pl_module, is_last_chance=True)

    def _protect_validation(self, trainer: Any, module: Any, is_last_chance: bool) -> None:
        if not self._has_checked_validation and modes_with_a_step(module, (False,)):
            done = [self.protect(module, task, is_last_chance) for task in _validations(trainer)]
            self._has_checked_validation = all(done)


def _training(trainer: Any) -> Task:
    batches = trainer.num_training_batches
    limits = [math.inf]
    if trainer.max_steps >= 0:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append((trainer.max_epochs - trainer.current_epoch) * batches)
    if trainer.reload_dataloaders_every_n_epochs:
        limits.append(trainer.reload_dataloaders_every_n_epochs * batches)
    steps = min(limits)
    is_resumed = trainer.global_step > 0  # it may be anywhere in its epoch
    length = Length(_finite(batches if is_resumed else min(batches, steps)), _finite(steps))
    return Task("the training loader", trainer.train_dataloader, LightningStep(), True, length)


def _validations(trainer: Any) -> list[Task]:
    loaders = trainer.val_dataloaders
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    loaders = loaders if isinstance(loaders, (list, tuple)) else [loaders]
    tasks = []
    for index, (loader, batches) in enumerate(zip(loaders, trainer.num_val_batches, strict=False)):
        name, step = "the validation loader", LightningStep()
        if len(loaders) > 1:
            name, step = f"validation loader {index}", LightningStep(index)
        tasks.append(Task(name, loader, step, False, Length(_finite(batches))))
    return tasks


def _finite(count: float) -> int | None:
    return int(count) if 0 < count < math.inf else None
