"""Settle what is to be checked: the model inside any wrapper, its example, the sizes, and where it runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from ..batches import Batches
from ..contract.faults import Rule
from ..contract.records import Case
from ..core import private
from ..core.location import Location
from ..core.tree import children, leaves, tensors
from ..errors import UsageError, UsageTypeError
from ..run import locate, machine, placement, sandbox
from ..run.example import Example, Inputs, name_of, readings_of
from ..run.memory import Budget
from ..run.placement import Placement
from ..run.program import Subject
from ..run.replicas import is_stock, tells_its_replicas
from ..sizes import SizeSet
from .options import Options, validate

_MOST_NAMES = 8  # in one note


@dataclass(frozen=True)
class Job:
    model: nn.Module  # inside any parallel wrapper
    prefix: str  # its path within the caller's model
    example: Example
    batches: Batches
    modes: tuple[bool, ...]  # `training` for each mode; the example must run in the first
    placement: Placement
    parity_on_gpu: bool  # the model is on the CPU, and a GPU is at hand
    target: str
    rules: list[Rule]
    time_limit: float
    budget: Budget | None
    origin: Location | None
    notes: tuple[str, ...]
    written: set[int]  # see Subject

    def subject(self, training: bool) -> Subject:
        subject = Subject(self.model, self.example, training, self.placement, self.origin, written=self.written)
        return replace(subject, shares_statistics=self.batches.shares_statistics)


def prepare(model: Any, example: Any, options: Options) -> Job:
    """Call this inside `sandbox.isolated`: it may run the model."""
    if not isinstance(model, nn.Module):
        hint = "make an instance of it" if isinstance(model, type) else "wrap it in an nn.Module"
        raise UsageTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}: {hint}")
    checked = validate(options)
    wrapper = private.uncompiled(model)
    inner, prefix, wrapper_replicas = unwrap(wrapper)
    requested, replicas = checked.requested, checked.replicas or wrapper_replicas
    modes = {"both": (inner.training, not inner.training), "train": (True,), "eval": (False,)}[checked.mode]
    dim = vars(wrapper).get("dim") if isinstance(wrapper, nn.DataParallel) else None
    likely = (2, 4, 8, 1, *((requested.first, requested.last) if requested and requested.last <= 1024 else ()))
    with _refusing_a_lost_device():
        readings = readings_of(
            example, options.get("example_kwargs"), options.get("batch_dim"), tuple(dict.fromkeys(likely)), dim
        )
    subject = Subject(inner, readings[0], modes[0], Placement(placement.CPU), locate.caller())
    if not subject.is_meta and any(t.is_meta for t in tensors(subject.example.inputs)):
        raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
    reach = _reach(subject)
    subject.written.update(reach.exposed)
    notes = _about_shared_state(reach.shared)
    wrapper_moves = inner is not wrapper and bool(vars(wrapper).get("device_ids"))
    choices = placement.candidates(inner, subject.example.inputs, checked.device, wrapper_moves)
    with _refusing_a_lost_device():
        machine.ask(choices[0].gpu)  # an earlier error in this process must not be blamed on the model
        subject = _placed(subject, choices, modes)
        chosen = readings[0]
        with contextlib.suppress(machine.OutOfMemory):  # the sweep will run out too, and say so
            subject = replace(subject, model=_materialised(subject))
            chosen = _choose_reading(subject, readings)
    if subject.placement.moves_weights and not choices[0].moves_weights:
        notes.append(f"Checked on {subject.device}, since the example does not run with the model on the CPU.")
    requested = requested or SizeSet(range(1, max(256, chosen.size) + 1))
    shares_statistics = replicas > 1 and tells_its_replicas(wrapper)
    sizes = Batches(requested, replicas, checked.epoch, _scatter_axis(wrapper, chosen), shares_statistics)
    parity_on_gpu = checked.device is None and not subject.placement.gpu and torch.cuda.is_available()
    return Job(
        subject.model, prefix, chosen, sizes, modes, subject.placement, parity_on_gpu, checked.target, checked.rules,
        checked.time_limit, checked.budget, subject.origin, tuple(notes), subject.written,
    )  # fmt: skip


def unwrap(model: nn.Module) -> tuple[nn.Module, str, int]:
    """The model inside a parallel wrapper, its path, and the number of replicas that the wrapper makes."""
    if isinstance(model, nn.DataParallel):
        return model.module, "module", max(len(model.device_ids), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, "module", 1
    return model, "", 1


@contextlib.contextmanager
def _refusing_a_lost_device() -> Iterator[None]:
    """With no example that runs, there is nothing to report on."""
    try:
        yield
    except machine.DeviceLost as lost:
        raise UsageError(f"the example cannot run: {lost}. {machine.RESTART}") from None
    except machine.OutOfMemory as error:
        raise UsageError(f"the example function runs out of memory at a small size: {error}") from None


def _reach(subject: Subject) -> sandbox.Reach:
    objects = {name_of(path): leaf for path, leaf in leaves(subject.example.inputs)}
    return sandbox.reach({"": subject.model, **objects})


def _about_shared_state(shared: list[str]) -> list[str]:
    if not shared:
        return []
    more = f" and {len(shared) - _MOST_NAMES} more" if len(shared) > _MOST_NAMES else ""
    return [f"Not isolated, so a run that uses one may have changed it: {', '.join(shared[:_MOST_NAMES])}{more}."]


def _placed(subject: Subject, choices: list[Placement], modes: tuple[bool, ...]) -> Subject:
    """The subject at the first placement where the example runs in each mode; failing that, in the first mode."""
    if len(choices) == 1 or subject.is_meta:
        return replace(subject, placement=choices[0])
    best, obstacle = subject.at_first_of(choices)
    if obstacle or len(modes) == 1:
        return best
    other, obstacle = replace(subject, training=modes[1]).at_first_of(choices[choices.index(best.placement) :])
    if obstacle or other.placement == best.placement:
        return best
    moved, obstacle = subject.at_first_of([other.placement])
    return best if obstacle else moved


def _scatter_axis(wrapper: nn.Module, example: Example) -> int | None:
    """The axis that DataParallel cuts. None for a subclass with its own ways; with no wrapper, that of the batch."""
    if isinstance(wrapper, nn.DataParallel):
        return vars(wrapper).get("dim", 0) if is_stock(wrapper) else None
    return next(iter(example.axes.values()), 0)


def _materialised(subject: Subject) -> nn.Module:
    """A lazy model has no shapes until it has run, so study a copy that has. The caller's stays lazy."""
    if not any(map(nn.parameter.is_lazy, (*subject.model.parameters(), *subject.model.buffers()))):
        return subject.model

    def forward(copy: nn.Module, given: Inputs, _: Any) -> nn.Module:
        try:
            with torch.no_grad():
                copy(*given[0], **given[1])
        except Exception:  # the sweep will meet the same error and report it
            return subject.model
        return copy

    size = subject.example.size
    return subject.execute(size, lambda: subject.inputs(Case(size)), forward)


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
