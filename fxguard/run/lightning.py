"""Run a LightningModule's own steps."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import re
from collections.abc import Collection, Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from ..core import tree
from .copier import descends_from
from .names import is_library_function, usage_of
from .placement import CPU, Move
from .quiet_trainer import PACKAGES, TRAINER, package_of
from .stepper import Caller, Step

_STEPS = {True: "training_step", False: "validation_step"}
_BATCH_ENDS = {True: "on_train_batch_end", False: "on_validation_batch_end"}
_EPOCH_HOOKS = (
    "on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end",
    "on_validation_epoch_start", "on_validation_epoch_end",
)  # fmt: skip
_METRICS = ("torchmetrics",)
_MAIN_LOSS = re.compile(r"((train|val|valid|validation)[_/. -])?loss([_/. -](train|val))?", re.IGNORECASE)
_WRITES = re.compile(r"[a-z]\w*_|(reset|clear|init|pop).*")  # methods that change what they are called on


def has_own(module: nn.Module, hook: str) -> bool:
    package = package_of(module)
    return package is not None and getattr(type(module), hook) is not getattr(package.LightningModule, hook)


def modes_with_a_step(module: nn.Module, modes: tuple[bool, ...]) -> tuple[bool, ...]:
    return tuple(training for training in modes if has_own(module, _STEPS[training]))


class LightningStep(Step):
    """`training_step` in training mode, and `validation_step` in eval mode, with the module's batch hooks."""

    must_give_a_loss = False  # None skips a batch

    def __init__(self, loader_index: int | None = None) -> None:
        """`loader_index` is given if there are several loaders."""
        self.loader_index = loader_index
        self.epoch_length = 0  # in steps; 0 if it is unknown
        self.count = 0  # it counts only for a module that asks how far the run is, since it is state to be followed
        self.unfinished: tuple[Any, ...] = ()  # the arguments for the hook that ends the last step

    def describe(self, training: bool) -> str:
        return _STEPS[training]

    def code(self, model: nn.Module, training: bool) -> Any:
        return getattr(type(model), _STEPS[training])

    def has_mode(self, model: nn.Module, training: bool) -> bool:
        return has_own(model, _STEPS[training])

    def move(self, model: nn.Module) -> Move:
        """Lightning moves the whole batch. These hooks are given it before that, so with them the step moves it."""
        is_seen_on_the_cpu = has_own(model, "on_before_batch_transfer") or has_own(model, "transfer_batch_to_device")
        return Move.NONE if is_seen_on_the_cpu else Move.ALL

    def left_out(self, model: nn.Module) -> list[str]:
        return ["callbacks, the hooks at the ends of an epoch, and later epochs of state that those reset"]

    def __call__(self, model: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
        training, precision = model.training, model.trainer.precision_plugin
        self._finish_last_step(model)
        epochs, batch_index = divmod(self.count, self.epoch_length) if self.epoch_length else (0, self.count)
        model.trainer.begin_step(training, self.count * training, epochs * training)
        batch = self._transferred(model, precision.convert_input(args[0]))
        numbers = (batch_index,) if self.loader_index is None else (batch_index, self.loader_index)
        method, result = getattr(model, _STEPS[training]), None
        takes_numbers = len(inspect.signature(method).parameters) > 1
        if not training or model.on_train_batch_start(batch, batch_index) != -1:
            with precision.train_step_context() if training else precision.val_step_context():
                result = method(batch, *numbers) if takes_numbers else method(batch)
        if has_own(model, _BATCH_ENDS[training]):
            outputs = {"loss": result} if training and not isinstance(result, dict) else result
            self.unfinished = tree.map_tensors(lambda tensor: tensor.detach(), (outputs, batch, *numbers))
        self.count += bool(self.unfinished) or model.trainer.has_read_progress or _reads_batch_index(model)
        return result

    def _transferred(self, model: Any, batch: Any) -> Any:
        index = self.loader_index or 0
        batch = model.on_before_batch_transfer(batch, index)
        if has_own(model, "transfer_batch_to_device") or (self.move(model) is Move.NONE and model.device != CPU):
            batch = model.transfer_batch_to_device(batch, model.device, index)
        return model.on_after_batch_transfer(batch, index)

    def _finish_last_step(self, model: Any) -> None:
        """Only now, since the hook may write to what that step's backward has needed."""
        if self.unfinished:
            with contextlib.suppress(KeyError, AttributeError, TypeError):  # it reads what a real trainer would have
                getattr(model, _BATCH_ENDS[model.training])(*self.unfinished)

    def resets_each_epoch(self, model: nn.Module, state: Collection[str]) -> bool:
        """The hooks are not run, since they evaluate and save. Their code is read for a write to this state."""
        classes: dict[str, type] = {path: type(module) for path, module in model.named_modules()}
        metrics = tuple(f"{path}." for path, cls in classes.items() if descends_from(cls, _METRICS))
        steering = [name for name in state if not name.startswith(metrics)]  # most hooks reset a metric
        names = {part for name in steering for part in re.findall(r"[A-Za-z_]\w*", name)}
        for usage in (usage_of(function.__code__) for function in _run_between_epochs(model)):
            may_write = usage.stores_items or any(map(_WRITES.fullmatch, usage.attributes))
            if names & usage.assigned_attributes or (may_write and names & usage.attributes):
                return True
        return False

    def also_made(self, model: Any) -> dict[tree.Name, Any]:
        """A step that returns nothing has its loss among what it logs. Other figures may well be NaN for one batch."""
        logged = model.trainer.logged.items()
        return {tree.Name(f"the logged {name}"): value for name, value in logged if _MAIN_LOSS.fullmatch(name)}


def _reads_batch_index(model: nn.Module) -> bool:
    hooks = [_STEPS[model.training], *(["on_train_batch_start"] if model.training else [])]
    methods = (inspect.unwrap(getattr(type(model), hook)) for hook in hooks if has_own(model, hook))
    return any(_reads_third_argument(method.__code__) for method in methods)


@functools.lru_cache(maxsize=64)
def _reads_third_argument(code: CodeType) -> bool:
    if code.co_argcount < 3:
        return False
    name = code.co_varnames[2]
    operands = (step.argval for step in dis.get_instructions(code) if "LOAD_FAST" in step.opname)
    return name in code.co_cellvars or any(name in (v if isinstance(v, tuple) else (v,)) for v in operands)


def _run_between_epochs(model: nn.Module) -> Iterator[FunctionType]:
    """The user's own hooks on the module and its callbacks, and the methods that those may call."""
    callbacks = getattr(vars(model).get(TRAINER), "callbacks", [])
    own = [callback for callback in callbacks if not type(callback).__module__.startswith(PACKAGES)]
    classes = {type(holder) for holder in (*model.modules(), *own)}
    waiting, seen = list(_EPOCH_HOOKS), set(_EPOCH_HOOKS)
    while waiting:
        name = waiting.pop()
        for method in (inspect.getattr_static(cls, name, None) for cls in classes):
            function = inspect.unwrap(method) if isinstance(method, FunctionType) else None
            if isinstance(function, FunctionType) and (name in _EPOCH_HOOKS or not is_library_function(function)):
                yield function
                waiting += usage_of(function.__code__).attributes - seen
                seen.update(waiting)
