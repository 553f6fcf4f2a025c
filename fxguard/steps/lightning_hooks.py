"""Read the code of the hooks that a run leaves out, to see whether they could change what its step does."""

from __future__ import annotations

import dis
import inspect
import itertools
import re
from collections.abc import Collection, Iterable, Sequence
from types import FunctionType

from torch import nn

from ..core import private
from ..emit.calls import nested_code
from ..isolate.copier import descends_from
from ..isolate.names import CHANGING, NameUsage, is_library_function, usage_of
from .quiet_trainer import real_trainer, users_callbacks

BETWEEN_EPOCHS = (
    "on_train_epoch_start", "on_train_epoch_end", "on_validation_start", "on_validation_end",
    "on_validation_epoch_start", "on_validation_epoch_end",
)  # fmt: skip
#: Lightning calls these around its own backward and update. A callback's hooks that end a batch are left out too.
BETWEEN_STEPS = (
    "on_before_backward", "backward", "on_after_backward", "on_before_optimizer_step", "optimizer_step",
    "on_before_zero_grad", "optimizer_zero_grad", "configure_gradient_clipping", "lr_scheduler_step",
)  # fmt: skip
_METRICS = ("torchmetrics",)

Code = list[FunctionType]


def of_module(model: nn.Module, hooks: Iterable[str]) -> Code:
    """Return the user's own hooks on the module, and the methods that those may call."""
    return _reached([type(module) for module in model.modules()], [type(model)], hooks)


def of_others(model: nn.Module, hooks: Iterable[str]) -> Code:
    """Return the user's own hooks on the callbacks and the data module, and the methods that those may call."""
    trainer = real_trainer(model)
    owners = [type(owner) for owner in (*users_callbacks(trainer), getattr(trainer, "datamodule", None))]
    return _reached([*owners, *(type(module) for module in model.modules())], owners, hooks)


def of_all(model: nn.Module, hooks: Collection[str]) -> Code:
    return of_module(model, hooks) + of_others(model, hooks)


def _reached(classes: Sequence[type], owners: Sequence[type], hooks: Iterable[str]) -> Code:
    waiting = [(name, owners) for name in hooks]
    seen, found = {"forward"}, dict[FunctionType, None]()
    while waiting:
        name, holders = waiting.pop()
        for method in (inspect.getattr_static(cls, name, None) for cls in dict.fromkeys(holders)):
            function = inspect.unwrap(method) if isinstance(method, FunctionType) else None
            if not isinstance(function, FunctionType) or function in found:
                continue
            if is_library_function(function) and (holders is classes or "lightning" in function.__module__):
                continue
            found[function] = None
            called = usage_of(function.__code__).attributes - seen
            waiting += [(other, classes) for other in called]
            seen.update(called)
    return list(found)


def forwards(model: nn.Module) -> Code:
    """Return the forwards of the user's own modules, which a step calls without naming them."""
    classes = [type(module) for module in model.modules()]
    return _reached(classes, classes, ["forward"])


def may_reset(code: Code, readers: Code, model: nn.Module, state: Collection[str]) -> bool:
    """Whether the code may write to any of this state, as `State` names it, that may steer the readers."""
    classes: dict[str, type] = {path: type(module) for path, module in model.named_modules()}
    metrics = tuple(f"{path}." for path, cls in classes.items() if descends_from(cls, _METRICS))
    steering = [name for name in state if not name.startswith(metrics)]  # most hooks reset a metric
    names = {part for name in steering for part in re.findall(r"[A-Za-z_]\w*", name)} - _only_added_to(readers)
    return any(_written(usage_of(function.__code__), names, names) for function in code)


def steered(readers: Code, writers: Code, model: nn.Module) -> str:
    """Return the name of an attribute that the readers use and the writers may write to, or nothing."""
    read = {name for function in readers for name in usage_of(function.__code__).attributes} - _only_added_to(readers)
    values = {name for module in model.modules() for name in _names_of_values(module)}
    written = (_written(usage_of(function.__code__), read, read & values) for function in writers)
    return min(set().union(*written), default="")


def _only_added_to(code: Code) -> set[str]:
    """Return the attributes that the code uses only to append to, as it does a list of outputs. They steer nothing."""
    added, read = set[str](), set[str]()
    for inner in (inner for function in code for inner in nested_code(function.__code__)):
        for step, following in itertools.pairwise(dis.get_instructions(inner)):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                (added if following.argval in ("append", "extend") else read).add(step.argval)
    return added - read


def _written(usage: NameUsage, assignable: Collection[str], changeable: Collection[str]) -> frozenset[str]:
    may_write = usage.stores_items or any(map(CHANGING.fullmatch, usage.attributes))
    return usage.assigned_attributes.intersection(assignable) | usage.attributes.intersection(
        changeable if may_write else ()
    )


def _names_of_values(module: nn.Module) -> list[str]:
    """Return the names of a module's buffers and plain attributes, apart from Lightning's and torch's own."""
    if type(module).__module__.startswith(("torch.", *_METRICS)):
        return []
    plain = [name for name, value in private.own_attributes(module) if not callable(value)]
    return [*plain, *private.buffer_slots(module)]
