"""Run a LightningModule's own steps, with a trainer that logs and saves nothing. Lightning is never imported here."""

from __future__ import annotations

import functools
import importlib
import inspect
import logging
import sys
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..core import tree
from .stepper import Caller, Step

PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_STEPS = {True: "training_step", False: "validation_step"}
_TAKEN_OVER = ("log", "log_dict", "print", "optimizers", "lr_schedulers", "manual_backward")
_EPOCH_HOOKS = (
    "on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end",
    "on_validation_epoch_start", "on_validation_epoch_end",
)  # fmt: skip
_TRAINER = "_trainer"  # where a module keeps it; the property raises if there is none


def package_of(module: nn.Module) -> Any:
    """The package whose LightningModule this is, or None."""
    loaded = (sys.modules[name] for name in PACKAGES if name in sys.modules)
    return next((package for package in loaded if isinstance(module, package.LightningModule)), None)


def has_own(module: nn.Module, hook: str) -> bool:
    package = package_of(module)
    return package is not None and getattr(type(module), hook) is not getattr(package.LightningModule, hook)


def modes_with_a_step(module: nn.Module, modes: tuple[bool, ...]) -> tuple[bool, ...]:
    return tuple(training for training in modes if has_own(module, _STEPS[training]))


class LightningStep(Step):
    """`training_step` in training mode, and `validation_step` in eval mode, after the module's batch hooks."""

    must_give_a_loss = False  # None skips a batch

    def __init__(self, loader_index: int | None = None) -> None:
        """`loader_index` is given if there are several loaders."""
        self.loader_index = loader_index

    def describe(self, training: bool) -> str:
        return _STEPS[training]

    def code(self, model: nn.Module, training: bool) -> Any:
        return getattr(type(model), self.describe(training))

    def __call__(self, model: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        (batch,), index = args, self.loader_index or 0
        precision = model.trainer.precision_plugin
        model.trainer.begin_step(model.training)
        batch = precision.convert_input(batch)
        batch = model.on_before_batch_transfer(batch, index)
        if has_own(model, "transfer_batch_to_device"):
            batch = model.transfer_batch_to_device(batch, model.device, index)
        batch = model.on_after_batch_transfer(batch, index)
        numbers = (0,) if self.loader_index is None else (0, index)
        if model.training and model.on_train_batch_start(batch, 0) == -1:
            return None
        method = getattr(model, self.describe(model.training))
        takes_numbers = len(inspect.signature(method).parameters) > 1
        with precision.train_step_context() if model.training else precision.val_step_context():
            return method(batch, *numbers) if takes_numbers else method(batch)

    def resets_each_epoch(self, model: nn.Module, state: Collection[str]) -> bool:
        """The hooks are not run, since they log and save. One that names the state, or calls a method, may reset it."""
        hooks = [getattr(type(model), hook) for hook in _EPOCH_HOOKS if has_own(model, hook)]
        named = {name for hook in hooks for name in inspect.unwrap(hook).__code__.co_names}
        stock = package_of(model).LightningModule
        calls_a_method = any(hasattr(type(model), name) and not hasattr(stock, name) for name in named)
        return calls_a_method or any(name.partition(".")[0].partition("[")[0] in named for name in state)

    def also_made(self, model: Any) -> dict[tree.Name, Any]:
        """A step that returns nothing has its loss among what it logs. Other figures may well be NaN for one batch."""
        logged = model.trainer.logged.items()
        return {tree.Name(f"the logged {name}"): value for name, value in logged if "loss" in name.lower()}


def quieten(model: nn.Module) -> None:
    """Give each LightningModule in a run's copy a trainer of its own."""
    for module in model.modules() if any(name in sys.modules for name in PACKAGES) else ():
        if package := package_of(module):
            attached = vars(module).get(_TRAINER)
            trainer = QuietTrainer(attached or _blank_trainer(package), module, package)
            own = {name: getattr(trainer, f"module_{name}") for name in _TAKEN_OVER}
            vars(module).update(own, **{_TRAINER: trainer})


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
        object.__setattr__(self, "own", own)
        object.__setattr__(self, "real", real)

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__:
            raise AttributeError(name)
        return self.own[name] if name in self.own else getattr(self.real, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self.own[name] = value

    def begin_step(self, training: bool) -> None:
        self.own.update(training=training, validating=not training, evaluating=not training, sanity_checking=False)
        self.logged.clear()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        pass

    @property
    def optimizers(self) -> list[Any]:
        return self._configured(torch.optim.Optimizer)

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
        return _alone_if_single(self.optimizers)

    def module_lr_schedulers(self) -> Any:
        return _alone_if_single(self._configured(torch.optim.lr_scheduler.LRScheduler)) or None

    def module_manual_backward(self, loss: torch.Tensor, *args: Any, **kwargs: Any) -> None:
        loss.backward(*args, **kwargs)


def _alone_if_single(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items
