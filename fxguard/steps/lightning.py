"""Run a LightningModule's own steps."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Collection, Mapping
from types import CodeType
from typing import Any

from torch import nn

from ..batches import Runs, steps_in
from ..contract import syntax
from ..contract.records import Symptom
from ..core import tree
from ..isolate.on_cpu import CPU
from . import lightning_hooks as hooks
from .moves import Move
from .quiet_trainer import package_of, real_trainer, users_callbacks
from .stepper import FIGURES, PREDICTION, Caller, TrainersStep, is_called_a_loss

STEPS = {"train": "training_step", "validation": "validation_step", "test": "test_step", "predict": "predict_step"}
_CONTEXTS = {"train": "train", "validation": "val", "test": "test", "predict": "predict"}
_ON_THE_CPU = ("on_before_batch_transfer", "transfer_batch_to_device")
_MAIN_LOSS = re.compile(r"((train|val|valid|validation|test)[_/. -])?loss([_/. -](train|val|test))?", re.IGNORECASE)
_LOSS_FUNCTIONS = re.compile(r"loss|criterion|entropy", re.IGNORECASE)


def has_own(module: nn.Module, hook: str) -> bool:
    package = package_of(module)
    return package is not None and getattr(type(module), hook) is not getattr(package.LightningModule, hook)


def modes_with_a_step(module: nn.Module, modes: tuple[bool, ...]) -> tuple[bool, ...]:
    return tuple(training for training in modes if has_own(module, STEPS["train" if training else "validation"]))


class _Epoch:
    """The sizes of an epoch's steps."""

    def __init__(self, runs: Runs) -> None:
        self.runs, self.length = runs, steps_in(runs)  # 0 if they are unknown

    def index_for(self, size: int, position: int) -> int:
        """Return the index in the epoch for a batch of this size: `position` if that suits, or the first that does."""
        places, start = [], 0
        for own_size, count in self.runs:
            if own_size == size:
                places.append(range(start, start + count))
            start += count
        return position if not places or any(position in place for place in places) else places[0].start


class LightningStep(TrainersStep):
    """`training_step` in training mode, and another stage's step in eval mode, with the hooks around a batch."""

    must_give_a_loss = False  # None skips a batch
    own_state = ("step.count", "step.unfinished")

    def __init__(
        self, eval_stage: str = "validation", loader_index: int | None = None, keeps_modes: bool = False
    ) -> None:
        """`loader_index` is given if there are several loaders. `keeps_modes` says that Lightning has set them."""
        self.eval_stage, self.loader_index, self.keeps_modes = eval_stage, loader_index, keeps_modes
        self.stage = "train"  # of this run
        self.epoch = _Epoch(())
        self.rows = range(0)  # of the batch at hand; their number would be followed as state
        self.count = 0  # it counts only for a module that asks how far the run is, since it is state to be followed
        self.unfinished: tuple[Any, ...] = ()  # the arguments for the hook that ends the last step

    def follow(self, runs: Runs) -> None:
        """Learn the job's own steps."""
        self.epoch = _Epoch(runs)

    def expect(self, size: int) -> None:
        self.rows = range(size)

    def _stage(self, training: bool) -> str:
        return "train" if training else self.eval_stage

    def describe(self, training: bool) -> str:
        return STEPS[self._stage(training)]

    def code(self, model: nn.Module, training: bool) -> Any:
        return getattr(type(model), self.describe(training))

    def set_mode(self, model: Any, training: bool) -> None:
        self.stage = self._stage(training)
        self.other_results = PREDICTION if self.stage == "predict" else FIGURES
        if self.keeps_modes:
            return
        if training or not has_own(model, f"on_{self.stage}_model_eval"):
            super().set_mode(model, training)
        else:
            getattr(model, f"on_{self.stage}_model_eval")()

    def move(self, model: nn.Module) -> Move:
        """Return how the batch gets to the GPU before the step.

        Lightning moves the whole batch. These hooks are given it before that, so with them the step moves it.
        """
        is_seen_on_the_cpu = any(has_own(model, hook) or _data_module_has(model, hook) for hook in _ON_THE_CPU)
        return Move.NONE if is_seen_on_the_cpu else Move.ALL

    def left_out(self, model: nn.Module) -> list[str]:
        return ["the hooks around an update and at the ends of an epoch, and later epochs of state that those reset"]

    def __call__(self, model: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        stage, trainer = self.stage, model.trainer
        training, precision = stage == "train", trainer.precision_plugin
        self._finish_last_step(model)
        epochs, position = divmod(self.count, self.epoch.length) if self.epoch.length else (0, self.count)
        batch_index = self.epoch.index_for(len(self.rows), position)
        updates = self.count // trainer.accumulate_grad_batches
        trainer.begin_step(stage, updates * training, epochs * training, batch_index == self.epoch.length - 1)
        batch = self._transferred(model, precision.convert_input(args[0]))
        numbers = (batch_index,) if self.loader_index is None else (batch_index, self.loader_index)
        result = None
        if self._begin_batch(model, batch, numbers) != -1 or not training:
            method = getattr(model, STEPS[stage])
            with getattr(precision, f"{_CONTEXTS[stage]}_step_context")():
                result = method(batch, *_numbers_for(method, numbers))
        if has_own(model, f"on_{stage}_batch_end"):
            outputs = {"loss": result} if training and not isinstance(result, dict) else result
            self.unfinished = tree.map_tensors(lambda tensor: tensor.detach(), (outputs, batch, *numbers))
        self.count += bool(self.unfinished) or trainer.has_read_progress or _reads_batch_index(model, stage)
        return result

    def _transferred(self, model: Any, batch: Any) -> Any:
        """Return the batch after Lightning's hooks for moving it.

        Each hook is the data module's if that has its own, as in Lightning.
        """

        def call(hook: str, *args: Any) -> Any:
            owner = model.trainer.datamodule if _data_module_has(model, hook) else model
            return getattr(owner, hook)(*args, self.loader_index or 0)

        moving = "transfer_batch_to_device"
        batch = call("on_before_batch_transfer", batch)
        has_own_way = has_own(model, moving) or _data_module_has(model, moving)
        if has_own_way or (self.move(model) is Move.NONE and model.device != CPU):
            batch = call(moving, batch, model.device)
        return call("on_after_batch_transfer", batch)

    def _begin_batch(self, model: Any, batch: Any, numbers: tuple[int, ...]) -> Any:
        """Run the hooks that begin a batch, and return what the module's own returns.

        A callback may change the batch.
        """
        hook, trainer = f"on_{self.stage}_batch_start", model.trainer
        for callback in users_callbacks(trainer.real):
            if not getattr(type(callback), hook).__module__.startswith((trainer.package.__name__, "fxguard.")):
                getattr(trainer.copy_of(callback), hook)(trainer, model, batch, *numbers)
        return getattr(model, hook)(batch, *numbers)

    def _finish_last_step(self, model: Any) -> None:
        """Run the hook that ends the step before this one.

        Only now, since the hook may write to what that step's backward has needed.
        """
        if self.unfinished:
            with contextlib.suppress(KeyError, AttributeError, TypeError):  # it reads what a real trainer would have
                getattr(model, f"on_{self.stage}_batch_end")(*self.unfinished)

    def loss_in(self, model: nn.Module, returned: Any) -> Any:
        """Return the loss among what a step has returned.

        Lightning does nothing with what an evaluation returns, so only its name tells a loss from another figure.
        """
        if self.stage == "train":
            return super().loss_in(model, returned)
        if self.stage == "predict":
            return None
        if isinstance(returned, Mapping):
            return super().loss_in(model, returned) if any(map(is_called_a_loss, returned)) else None
        method = inspect.unwrap(self.code(model, training=False))
        return returned if _returns_a_loss(getattr(method, "__code__", None)) else None

    def also_made(self, model: Any) -> dict[tree.Name, Any]:
        """Return the losses that the step has logged.

        A step that returns nothing has its loss among what it logs. Other figures may well be NaN for one batch.
        """
        logged = model.trainer.logged.items()
        return {tree.Name(f"the logged {name}"): value for name, value in logged if _MAIN_LOSS.fullmatch(name)}

    # The hooks that are not run.

    def resets_each_epoch(self, model: nn.Module, training: bool, state: Collection[str]) -> bool:
        run = self._run_code(model, self._stage(training))
        return hooks.may_reset(hooks.of_all(model, hooks.BETWEEN_EPOCHS), run, model, state)

    def excuse(self, model: nn.Module, training: bool, symptom: Symptom, steps: int, state: Collection[str]) -> str:
        stage = self._stage(training)
        skipped = hooks.of_all(model, hooks.BETWEEN_STEPS if training else ())
        skipped += hooks.of_others(model, [f"on_{stage}_batch_end"])
        if hooks.may_reset(skipped, self._run_code(model, stage), model, state):
            return "a hook that runs between steps may change the state that leads there"
        if 0 < self.epoch.length <= steps:
            other_step = STEPS["validation" if training else "train"]
            skipped += hooks.of_all(model, (*hooks.BETWEEN_EPOCHS, other_step))
        if name := self._steered_by(skipped, model, stage):
            return f"a hook that fxguard does not run may set {name}"
        return super().excuse(model, training, symptom, steps, state)

    def may_change_with_training(self, model: nn.Module) -> bool:
        """Whether an evaluation reads something that training, or a hook that comes before it, has yet to set."""
        training = ("training_step", "on_train_batch_start", "on_train_batch_end")
        to_come = hooks.of_all(model, (*training, *hooks.BETWEEN_STEPS, *hooks.BETWEEN_EPOCHS))
        return bool(self._steered_by(to_come, model, self.eval_stage))

    def _steered_by(self, skipped: hooks.Code, model: nn.Module, stage: str) -> str:
        """Return the name of an attribute that this stage's step reads, and that the skipped code may write to."""
        run = self._run_code(model, stage)
        return hooks.steered(run, [function for function in skipped if function not in run], model)

    def _run_code(self, model: nn.Module, stage: str) -> hooks.Code:
        """Return the user's code that this stage's step runs."""
        around = (f"on_{stage}_batch_start", *_ON_THE_CPU, "on_after_batch_transfer")
        own = hooks.of_module(model, (STEPS[stage], f"on_{stage}_batch_end"))
        return hooks.of_all(model, around) + own + hooks.forwards(model)


def _data_module_has(model: Any, hook: str) -> bool:
    module = getattr(model, "module", model) if package_of(model) is None else model  # inside a parallel wrapper
    data, package = getattr(real_trainer(module), "datamodule", None), package_of(module)
    stock = getattr(package.LightningDataModule, hook)
    return data is not None and getattr(getattr(data, hook), "__func__", None) is not stock


def _numbers_for(method: Any, numbers: tuple[int, ...]) -> tuple[int, ...]:
    """Return the indices that a step is given after its batch.

    Lightning leaves the batch's index out for a step that takes none.
    """
    parameters = list(inspect.signature(method).parameters)
    if parameters[1:] == ["dataloader_idx"]:
        return numbers[1:]
    return numbers if len(parameters) > 1 else ()


@functools.lru_cache(maxsize=64)
def _returns_a_loss(code: CodeType | None) -> bool:
    """Whether the function returns something that it calls a loss, or one thing from a loss function."""
    file = syntax.read(code.co_filename) if code else None
    function = file.function_at(code.co_firstlineno) if file and code else None
    results = syntax.returned(function) if function else []
    firsts = (result.elts[0] if isinstance(result, ast.Tuple) and result.elts else result for result in results)
    return any(_LOSS_FUNCTIONS.search(ast.unparse(getattr(first, "func", first))) for first in firsts)


def _reads_batch_index(model: nn.Module, stage: str) -> bool:
    names = (STEPS[stage], f"on_{stage}_batch_start")
    methods = (inspect.unwrap(getattr(type(model), hook)) for hook in names if has_own(model, hook))
    return any(_reads_third_argument(method.__code__) for method in methods)


@functools.lru_cache(maxsize=64)
def _reads_third_argument(code: CodeType) -> bool:
    if code.co_argcount < 3:
        return False
    name = code.co_varnames[2]
    operands = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return name in code.co_cellvars or any(name in (v if isinstance(v, tuple) else (v,)) for v in operands)
