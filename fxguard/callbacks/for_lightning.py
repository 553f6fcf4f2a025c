"""The guard for Lightning's Trainer, under either of its package names."""

from __future__ import annotations

import copy
import functools
import importlib
import importlib.util
import math
import sys
from typing import Any

from ..engine.loop import Length, Loop
from ..steps.lightning import LightningStep, has_own
from ..steps.quiet_trainer import PACKAGES
from .guard import Guard

#: For each stage but training: the trainer's word for it, and the name of its loader.
_EVALUATIONS = {"validation": ("val", "validation"), "test": ("test", "test"), "predict": ("predict", "prediction")}


def _callback_classes() -> list[type]:
    """Return Lightning's Callback class under each package name that is in use, or else that is installed."""
    installed = (name for name in PACKAGES if importlib.util.find_spec(name.partition(".")[0]))
    names = [name for name in PACKAGES if name in sys.modules] or list(installed)
    if not names:
        raise ImportError("LightningGuard needs Lightning: pip install lightning")
    return [importlib.import_module(name).Callback for name in names]


class LightningGuard(Guard, *_callback_classes()):  # type: ignore[misc]
    """Checks each stage's step on the run's own loaders, before the first step of that stage.

    That is as late as can be, so that a checkpoint is loaded and the module's own hooks have set it up.
    """

    _checked: frozenset[str] = frozenset()  # the stages other than training
    _is_new_epoch = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._checked = frozenset()
        self.forget_layers()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_new_epoch = True
        every = trainer.reload_dataloaders_every_n_epochs
        if every and trainer.current_epoch and trainer.current_epoch % every == 0:
            self._start_afresh()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._is_new_epoch = True  # a run that resumes within an epoch does not start one

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        is_new_epoch, self._is_new_epoch = self._is_new_epoch, False
        if not is_new_epoch or not self.trains_other_layers(pl_module):
            return
        self.protect(_training(trainer, pl_module))
        if _validates(trainer):
            self._protect_stage("validation", trainer, pl_module, has_begun=False)

    def on_validation_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int, *_: Any, **__: Any
    ) -> None:
        if not (trainer.sanity_checking and batch_idx):
            self._protect_stage("validation", trainer, pl_module, has_begun=True)

    def on_test_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._protect_stage("test", trainer, pl_module, has_begun=True)

    def on_predict_batch_start(self, trainer: Any, pl_module: Any, *args: Any, **kwargs: Any) -> None:
        self._protect_stage("predict", trainer, pl_module, has_begun=True)

    def _protect_stage(self, stage: str, trainer: Any, module: Any, has_begun: bool) -> None:
        """Check the loaders of one stage, unless that is done.

        A validation that comes before any training is tried again later, if what is to come could change it.
        """
        if stage in self._checked or not (stage == "predict" or has_own(module, f"{stage}_step")):
            return
        is_early = not has_begun or trainer.sanity_checking
        may_change = is_early and LightningStep(stage).may_change_with_training(module)
        done = [self.protect(loop, is_early, may_change) for loop in _evaluations(stage, trainer, module, has_begun)]
        if all(done):
            self._checked |= {stage}


def _training(trainer: Any, module: Any) -> Loop:
    batches = trainer.num_training_batches
    limits = [math.inf]
    if trainer.max_steps >= 0:
        limits.append((trainer.max_steps - trainer.global_step) * trainer.accumulate_grad_batches)
    if trainer.max_epochs is not None and trainer.max_epochs >= 0:
        limits.append((trainer.max_epochs - trainer.current_epoch) * batches)
    if trainer.reload_dataloaders_every_n_epochs:
        limits.append(trainer.reload_dataloaders_every_n_epochs * batches)
    steps = min(limits)
    step = LightningStep(keeps_modes=True)
    step.is_within_an_epoch = trainer.fit_loop.epoch_loop.batch_idx > 0
    length = Length(_finite(batches if step.is_within_an_epoch else min(batches, steps)), _finite(steps))
    loader, others = trainer.train_dataloader, functools.partial(_loops_beside, "validation", trainer, module)
    return Loop(
        module, loader, step, training=True, replicas=1, length=length, name="the training loader", others=others
    )


def _loops_beside(stage: str, trainer: Any, module: Any) -> list[Loop]:
    """Return the loops of one stage, and during `fit` the training loop too."""
    is_fitting = trainer.state.fn == "fit"
    loops = [_training(trainer, module)] if is_fitting and trainer.train_dataloader is not None else []
    if not is_fitting or _validates(trainer):
        loops += _evaluations(stage, trainer, module, has_begun=False)
    return loops


def _validates(trainer: Any) -> bool:
    return trainer.enable_validation and trainer.val_dataloaders is not None


def _evaluations(stage: str, trainer: Any, module: Any, has_begun: bool) -> list[Loop]:
    word, kind = _EVALUATIONS[stage]
    loaders = getattr(trainer, f"{word}_dataloaders")
    if isinstance(loaders, dict):
        loaders = list(loaders.values())
    loaders = loaders if isinstance(loaders, (list, tuple)) else [loaders]
    loops, others = [], functools.partial(_loops_beside, stage, trainer, module)
    for index, (loader, batches) in enumerate(zip(loaders, getattr(trainer, f"num_{word}_batches"), strict=False)):
        name, step = f"the {kind} loader", LightningStep(stage, keeps_modes=has_begun)
        if len(loaders) > 1:
            name, step.loader_index = f"{kind} loader {index}", index
        given, length = _as_it_was_given(loader), Length(_finite(batches))
        loops.append(Loop(module, given, step, training=False, replicas=1, length=length, name=name, others=others))
    return loops


def _as_it_was_given(loader: Any) -> Any:
    """Return a loader without Lightning's changes.

    For predictions, Lightning puts a wrapper around the batch sampler, which is in the middle of its pass.
    """
    inner = getattr(getattr(loader, "batch_sampler", None), "__dict__", {}).get("_batch_sampler")
    if inner is None:
        return loader
    twin = copy.copy(loader)
    vars(twin)["batch_sampler"] = inner
    return twin


def _finite(count: float) -> int | None:
    return int(count) if 0 < count < math.inf else None
