"""Give a run's LightningModules a trainer that logs and saves nothing. Lightning is never imported here."""

from __future__ import annotations

import functools
import importlib
import logging
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ..core import tree

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
TRAINER = "_trainer"  # where a module keeps it; the property raises if there is none
_DEVICE = "_device"
_TAKEN_OVER = ("log", "log_dict", "print", "optimizers", "lr_schedulers", "manual_backward")


def package_of(module: nn.Module) -> Any:
    """The package whose LightningModule this is, or None."""
    loaded = (sys.modules[name] for name in PACKAGES if name in sys.modules)
    return next((package for package in loaded if isinstance(module, package.LightningModule)), None)


def quieten(model: nn.Module) -> None:
    """Give each LightningModule in a run's copy a trainer of its own."""
    if not any(name in sys.modules for name in PACKAGES):
        return
    for module in model.modules():
        if package := package_of(module):
            attached = vars(module).get(TRAINER)
            trainer = QuietTrainer(attached or _blank_trainer(package), module, package)
            own = {name: getattr(trainer, f"module_{name}") for name in _TAKEN_OVER}
            vars(module).update(own, **{TRAINER: trainer})


def tell_device(module: nn.Module, device: torch.device) -> None:
    """For a copy whose weights were moved. A LightningModule or a metric keeps its `device`, which `to` would set."""
    has_property = isinstance(getattr(type(module), "device", None), property)
    if has_property and isinstance(vars(module).get(_DEVICE), torch.device):
        vars(module)[_DEVICE] = device


@functools.cache
def _blank_trainer(package: Any) -> Any:
    """For a module that has none yet."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it would announce the machine's devices
    try:
        return package.Trainer(accelerator="cpu", devices=1, max_epochs=1, barebones=True)
    finally:
        logging.disable(before)


class QuietTrainer:
    """Reads go to the real trainer. Writes stay here, and the optimizers are those of the run's copy."""

    __slots__ = ("own", "real")  # with no `__dict__`, no search of a module's state leads into the real trainer
    own: dict[str, Any]
    real: Any

    def __init__(self, real: Any, module: nn.Module, package: Any) -> None:
        logger = importlib.import_module(f"{package.__name__}.loggers.logger").DummyLogger()
        own = {"lightning_module": module, "model": module, "logger": logger, "loggers": [logger], "logged": {}}
        own.update(package=package, progress={}, has_read_progress=False)
        object.__setattr__(self, "own", own)
        object.__setattr__(self, "real", real)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        if name in self.own["progress"]:
            self.own["has_read_progress"] = True
            return getattr(self.real, name) + self.own["progress"][name]
        return self.own[name] if name in self.own else getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.own[name] = value

    def begin_step(self, training: bool, steps: int, epochs: int) -> None:
        """So many steps and epochs of training have gone by in this run."""
        self.own["progress"] = {"global_step": steps, "current_epoch": epochs}
        self.own.update(training=training, validating=not training, evaluating=not training, sanity_checking=False)
        self.logged.clear()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def optimizers(self) -> list[Any]:
        return self._configured(torch.optim.Optimizer)

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        config = importlib.import_module(f"{self.package.__name__}.utilities.types").LRSchedulerConfig
        return list(map(config, self._configured(torch.optim.lr_scheduler.LRScheduler)))

    def _configured(self, kind: type) -> list[Any]:
        if "configured" not in self.own:
            self.own["configured"] = self.lightning_module.configure_optimizers()
        return list(dict.fromkeys(leaf for _, leaf in tree.leaves(self.own["configured"]) if isinstance(leaf, kind)))

    # In place of the module's methods of these names.

    def module_log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() != 1:
            raise ValueError(f"self.log({name!r}, ...) needs one number, and got shape {tuple(value.shape)}")
        self.logged[name] = value

    def module_log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        for name, value in dictionary.items():
            self.module_log(name, value)

    def module_print(self, *args: Any, **kwargs: Any) -> None:
        pass

    def module_optimizers(self, use_pl_optimizer: bool = True) -> Any:
        for optimizer in self.optimizers:
            optimizer.optimizer = optimizer  # as Lightning's wrapper has
        return _alone_if_single(self.optimizers)

    def module_lr_schedulers(self) -> Any:
        return _alone_if_single(self._configured(torch.optim.lr_scheduler.LRScheduler)) or None

    def module_manual_backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)


def _alone_if_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
