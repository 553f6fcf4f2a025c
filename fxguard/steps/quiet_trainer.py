"""Give a run's LightningModules a trainer that logs and saves nothing. Lightning is never imported here."""

from __future__ import annotations

import copy
import functools
import importlib
import logging
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..confine.trackers import Sink
from ..core import tree
from ..core.code import is_users_module
from ..isolate import guesses, sandbox

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER = "_trainer"  # where a module keeps it; the property raises if there is none
#: Each stage of a run, with the trainer's flag that is true in it.
STAGES = {"train": "training", "validation": "validating", "test": "testing", "predict": "predicting"}
_DEVICE = "_device"
_TAKEN_OVER = ("log", "log_dict", "print", "optimizers", "lr_schedulers", "manual_backward")
_METRICS = ("callback_metrics", "logged_metrics", "progress_bar_metrics")
_LOOPS = ("fit_loop", "validate_loop", "test_loop", "predict_loop")
_PLAIN = (str, int, float, os.PathLike)


def package_of(module: nn.Module) -> Any:
    """Return the package whose LightningModule this is, or None."""
    loaded = (sys.modules[name] for name in PACKAGES if name in sys.modules)
    return next((package for package in loaded if isinstance(module, package.LightningModule)), None)


def real_trainer(module: nn.Module) -> Any:
    """Return the job's own trainer, which is only to be read. None if the module has none."""
    attached = vars(module).get(TRAINER)
    return attached.real if isinstance(attached, QuietTrainer) else attached


def users_callbacks(trainer: Any) -> list[Any]:
    return [callback for callback in getattr(trainer, "callbacks", ()) if is_users_module(type(callback).__module__)]


def quieten(model: nn.Module) -> None:
    """Give each LightningModule in a run's copy a trainer of its own."""
    if not any(name in sys.modules for name in PACKAGES):
        return
    for module in reversed(list(model.modules())):  # so that the outermost one's stands for the real trainer
        if package := package_of(module):
            trainer = QuietTrainer(real_trainer(module) or _blank_trainer(package), module, package)
            own = {name: getattr(trainer, f"module_{name}") for name in _TAKEN_OVER}
            vars(module).update(own, **{TRAINER: trainer})
            sandbox.current_copier().replace(trainer.real, trainer)


def tell_device(module: nn.Module, device: torch.device) -> None:
    """Set the `device` of a LightningModule or a metric whose weights were moved, as `to` would have."""
    has_property = isinstance(getattr(type(module), "device", None), property)
    if has_property and isinstance(vars(module).get(_DEVICE), torch.device):
        vars(module)[_DEVICE] = device


@functools.cache
def _blank_trainer(package: Any) -> Any:
    """Return a trainer for a module that has none yet."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it would announce the machine's devices
    try:
        return package.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
    finally:
        logging.disable(before)


class MutedLogger(Sink):
    """In place of a logger or its experiment. It has that one's class, names and folders, and takes any call."""

    def __init__(self, real: Any, folder: str) -> None:
        vars(self).update(_real=real, _folder=folder)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return MutedLogger if self._real is None else type(self._real)

    def __getattr__(self, name: str) -> Any:
        if name == "experiment":
            return MutedLogger(getattr(self._real, "__dict__", {}).get("_experiment"), self.log_dir)
        value = None
        if hasattr(self._real, "__dict__") and not name.startswith("__"):
            twin = object.__new__(type(self._real))  # a property may keep what it has worked out
            vars(twin).update(vars(self._real))
            value = getattr(twin, name, None)
        if isinstance(value, _PLAIN):
            return value
        return self._folder if name.endswith("dir") else super().__getattr__(name)


class QuietTrainer:
    """What is read from it is the run's copy of the real trainer's: its data module, optimizers, callbacks and so on.

    Each is copied when it is first asked for. Writes stay here.
    """

    __slots__ = ("own", "real")  # with no `__dict__`, no search of a module's state leads into the real trainer
    own: dict[str, Any]
    real: Any

    def __init__(self, real: Any, module: nn.Module, package: Any) -> None:
        real_loggers = [None] if real.barebones else real.loggers
        loggers = [MutedLogger(logger, str(real.default_root_dir)) for logger in real_loggers]
        own: dict[str, Any] = {"lightning_module": module, "model": module, "loggers": loggers}
        own["logger"] = loggers[0] if loggers else None
        own.update(package=package, progress={}, has_read_progress=False, logged={}, ever_logged={})
        object.__setattr__(self, "own", own)
        object.__setattr__(self, "real", real)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        if name in self.own["progress"]:
            self.own["has_read_progress"] = True
            return self.own["progress"][name]
        if name in self.own:
            return self.own[name]
        if name in _LOOPS:
            guesses.note(f"it reads trainer.{name}, which follows only the real job", guesses.Effect.SHAPES)
        return self._metrics(name) if name in _METRICS else self.copy_of(getattr(self.real, name))

    def __setattr__(self, name: str, value: Any) -> None:
        self.own[name] = value

    def copy_of(self, value: Any) -> Any:
        return sandbox.current_copier().later(value, "trainer")

    def begin_step(self, stage: str, steps: int, epochs: int, is_last_batch: bool) -> None:
        """Start a step, after so many of the optimizer's steps and so many epochs of this run."""
        steps, epochs = self.real.global_step + steps, self.real.current_epoch + epochs
        self.own["progress"] = {"global_step": steps, "current_epoch": epochs, "is_last_batch": is_last_batch}
        self.own["state"] = copy.copy(self.real.state)
        self.state.stage = self._imported("trainer.states").RunningStage("validate" if stage == "validation" else stage)
        self.own.update({flag: stage == other for other, flag in STAGES.items()})
        self.own.update(evaluating=stage in ("validation", "test"), sanity_checking=False)
        self.logged.clear()

    def _note_if_behind(self, name: str, progress: str) -> None:
        """Note a guess if the step reads a part of the trainer that the real loop would have brought up to date."""
        if self.progress and self.progress[progress] > getattr(self.real, progress):
            guesses.note(f"it reads the trainer's {name}, which only the real loop fills", guesses.Effect.VALUES)

    def _metrics(self, name: str) -> dict[str, Any]:
        """Return the metrics of this name, as the run sees them.

        The real trainer's own property would reduce its metrics over all ranks.
        """
        self._note_if_behind(name, "current_epoch")
        earlier = vars(vars(self.real)["_logger_connector"]).get(f"_{name}", {})
        figures = {key: value for key, value in self.ever_logged.items() if not isinstance(value, nn.Module)}
        return {**self.copy_of(earlier), **{key: torch.as_tensor(value).detach() for key, value in figures.items()}}

    def save_checkpoint(self, filepath: Any, *args: Any, **kwargs: Any) -> None:
        """Write an empty checkpoint, since the step may go on to rename or delete the file."""
        guesses.note("it saves a checkpoint, which is empty in a check", guesses.Effect.VALUES)
        os.makedirs(os.path.dirname(filepath) or ".", exist_ok=True)
        torch.save({}, filepath)

    @property
    def log_dir(self) -> Any:
        """The real trainer would ask the first rank."""
        return self.logger.log_dir if self.logger else self.real.default_root_dir

    @property
    def optimizers(self) -> list[Any]:
        if self.lightning_module.automatic_optimization:
            self._note_if_behind("optimizers", "global_step")
        return self.copy_of(self.real.optimizers) or self._configured(torch.optim.Optimizer)

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        if self.real.optimizers:
            return self.copy_of(self.real.lr_scheduler_configs)
        config = self._imported("utilities.types").LRSchedulerConfig
        return list(map(config, self._configured(torch.optim.lr_scheduler.LRScheduler)))

    def _configured(self, kind: type) -> list[Any]:
        """Return the optimizers or schedulers that the module configures, for a trainer that has not set them up."""
        if "configured" not in self.own:
            self.own["configured"] = self.lightning_module.configure_optimizers()
        return list(dict.fromkeys(leaf for _, leaf in tree.leaves(self.own["configured"]) if isinstance(leaf, kind)))

    def _imported(self, name: str) -> Any:
        return importlib.import_module(f"{self.package.__name__}.{name}")

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        """Step an optimizer for Lightning's wrapper of it, which takes this trainer for its strategy."""

        def evaluate() -> Any:
            loss = closure()
            self.lightning_module.on_before_optimizer_step(optimizer)
            return loss

        return optimizer.step(closure=evaluate, **kwargs)

    # In place of the module's methods of these names.

    def module_log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"self.log({name!r}, ...) needs one number, and got shape {tuple(value.shape)}")
        self.logged[name] = self.ever_logged[name] = value
        if kwargs.get("on_step", self.training) and kwargs.get("on_epoch"):
            self.ever_logged[f"{name}_step"] = value

    def module_log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self.module_log(name, value, **kwargs)

    def module_print(self, *args: Any, **kwargs: Any) -> None:
        pass

    def module_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        optimizers = self.optimizers
        if "wrapped" not in self.own:
            self.own["wrapped"] = list(map(self._imported("core.optimizer").LightningOptimizer, optimizers))
            for wrapper in self.wrapped:
                vars(wrapper)["_strategy"] = self
        return _alone_if_single(self.wrapped if use_pl_optimizer else optimizers)

    def module_lr_schedulers(self) -> Any:
        return _alone_if_single([config.scheduler for config in self.lr_scheduler_configs]) or None

    def module_manual_backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        """Run a backward without the real strategy, which would tell the job's DistributedDataParallel."""
        self.lightning_module.on_before_backward(loss)
        self.lightning_module.backward(loss, *args, **kwargs)
        self.lightning_module.on_after_backward()


def _alone_if_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
