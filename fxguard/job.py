"""Check the caller's arguments and settle their defaults."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import nn

from . import batches, inputs, private, registry
from .batches import Batches
from .emit.clone import clone
from .errors import UsageError, UsageTypeError
from .inputs import Example
from .memory import Budget
from .report.location import Location
from .rule import Rule
from .sizes import SizeSet
from .trace import sandbox, stack
from .trace.record import Case
from .trace.subject import Subject
from .tree import children, tensors


class Options(TypedDict, total=False):
    """The keyword arguments of `check` and `transform`. docs/api.md describes each."""

    example_kwargs: Mapping[str, Any] | None
    batch: Any
    batch_dim: Any
    replicas: int | None
    mode: Literal["both", "train", "eval"]
    device: str | torch.device | None
    target: Literal["cpu", "cuda"] | None
    select: str | Iterable[str] | None
    ignore: str | Iterable[str] | None
    rules: Iterable[Rule | type[Rule]]
    settings: Mapping[str, Any] | None
    time_limit: float
    memory: str | int | None
    optimizer: str | None


@dataclass(frozen=True)
class Job:
    model: nn.Module  # inside any parallel wrapper
    prefix: str  # its path within the caller's model
    example: Example
    batches: Batches
    modes: tuple[bool, ...]  # `training` for each mode; the example must run in the first
    device: torch.device
    target: str
    rules: list[Rule]
    time_limit: float
    budget: Budget | None
    origin: Location | None

    def subject(self, training: bool) -> Subject:
        return Subject(self.model, self.example, training, self.device, self.origin)


def prepare(model: Any, example: Any, options: Options) -> Job:
    """Call this inside `sandbox.isolated`: it may run the model."""
    if not isinstance(model, nn.Module):
        hint = "make an instance of it" if isinstance(model, type) else "wrap it in an nn.Module"
        raise UsageTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}: {hint}")
    checked = validate(options)
    inner, prefix, wrapper_replicas = unwrap(private.uncompiled(model))
    requested, device = checked.requested, checked.device
    modes = {"both": (inner.training, not inner.training), "train": (True,), "eval": (False,)}[checked.mode]
    batch_dim = options.get("batch_dim")
    if batch_dim is None and isinstance(model, nn.DataParallel) and vars(model).get("dim"):
        batch_dim = model.dim
    likely = (2, 4, 8, 1, *((requested.first, requested.last) if requested and requested.last <= 1024 else ()))
    readings = inputs.readings(example, options.get("example_kwargs"), batch_dim, tuple(dict.fromkeys(likely)))
    subject = Subject(inner, readings[0], modes[0], device, stack.caller())
    if not subject.is_meta and any(t.is_meta for t in tensors(subject.example.inputs)):
        raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
    subject = replace(subject, model=_materialised(subject))
    chosen = _choose_reading(subject, readings)
    requested = requested or SizeSet(range(1, max(256, chosen.size) + 1))
    sizes = Batches(requested, checked.replicas or wrapper_replicas, checked.epoch)
    return Job(
        subject.model, prefix, chosen, sizes, modes, device, checked.target, checked.rules, checked.time_limit,
        checked.budget, subject.origin,
    )  # fmt: skip


class _Checked(NamedTuple):
    requested: SizeSet | None
    epoch: batches.Epoch | None
    replicas: int | None
    mode: str
    device: torch.device
    target: str
    time_limit: float
    rules: list[Rule]
    budget: Budget | None


def validate(options: Mapping[str, Any]) -> _Checked:
    """Check the options that do not depend on the model."""
    if unknown := set(options) - set(Options.__annotations__):
        raise UsageTypeError(f"unknown argument {min(unknown)!r}: pass any of {', '.join(Options.__annotations__)}")
    requested, epoch = (None, None) if options.get("batch") is None else batches.parse(options["batch"])
    replicas = None if options.get("replicas") is None else batches.positive(options["replicas"], "replicas")
    mode = _one_of("mode", options.get("mode", "both"), ("both", "train", "eval"))
    device = _device(options.get("device"))
    target = _one_of("target", options.get("target") or device.type, ("cpu", "cuda"))
    seconds = options.get("time_limit", 60)
    if isinstance(seconds, bool) or not isinstance(seconds, (int, float)) or not seconds >= 0:
        raise UsageError(f"time_limit must be a number of seconds, zero or more, got {seconds!r}")
    rules = registry.choose(
        options.get("select"), options.get("ignore"), options.get("rules", ()), options.get("settings")
    )
    budget = Budget.parse(options.get("memory"), options.get("optimizer"))
    return _Checked(requested, epoch, replicas, mode, device, target, min(seconds, 1e9), rules, budget)


def unwrap(model: nn.Module) -> tuple[nn.Module, str, int]:
    """The model inside a parallel wrapper, its path, and the number of replicas that the wrapper makes."""
    if isinstance(model, nn.DataParallel):
        return model.module, "module", max(len(model.device_ids), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, "module", 1
    return model, "", 1


def _one_of(name: str, value: Any, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, allowed))}, got {value!r}")
    return str(value)


def _device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = torch.device("meta")
    if device.type not in ("cpu", "cuda"):
        raise UsageError(f'device must be "cpu" or a CUDA device such as "cuda:0", got {name!r}')
    if device.type == "cuda" and (device.index or 0) >= (torch.cuda.device_count() if torch.cuda.is_available() else 0):
        raise UsageError(
            f'device="{name}", but no such CUDA GPU is available: pass device="cpu", with target="cuda" to apply '
            "CUDA's size limits without one"
        )
    return device


def _materialised(subject: Subject) -> nn.Module:
    """A lazy model has no shapes until it has run, so study a copy that has. The caller's stays lazy."""
    model = subject.model
    if not any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        return model
    copy = clone(model, sandbox.on_device(subject.device))
    args, kwargs = sandbox.inputs_on(subject.device, subject.example.at(subject.example.size))
    try:
        with torch.no_grad():
            copy(*args, **kwargs)
    except Exception:  # the sweep will meet the same error and report it
        return model
    return copy


def _choose_reading(subject: Subject, readings: list[Example]) -> Example:
    if len(readings) == 1 or subject.is_meta:
        return readings[0]

    def run(example: Example, size: int) -> Any:
        return replace(subject, example=example).run(Case(size))

    if readings[0].function:
        return next((example for example in readings if not run(example, example.size).raised), readings[0])
    # A list of tensors holds samples, unless the model takes a longer first axis and ignores the list's length.
    as_samples, as_batches = readings
    longer = run(as_samples, as_samples.size + 1)
    lengths = [v.shape[0] for _, v in longer.outputs() if v.rank] + [len(children(longer.output) or ())]
    if not longer.raised and (longer.size in lengths or not any(v.rank for _, v in longer.outputs())):
        return as_samples
    return as_samples if run(as_batches, as_batches.size + 1).raised else as_batches
