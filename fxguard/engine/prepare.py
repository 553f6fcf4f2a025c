"""Settle a job: the model inside any wrapper, its step, its example, the sizes, and where it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..batches import Batches
from ..core import private
from ..core.clock import Clock
from ..core.policy import Policy
from ..core.tree import tensors
from ..diagnose.accepting import Accepting
from ..diagnose.job import Job, has_replicas
from ..diagnose.places import Places
from ..errors import UsageError, UsageTypeError
from ..grid import BATCH_AXIS, require_small_enough
from ..inputs import forms, placement
from ..inputs.example import Example
from ..inputs.loader import data as loaders
from ..inputs.loader.data import Data
from ..inputs.loader.order import Order, is_loader
from ..inputs.placement import Placement
from ..record import locate
from ..record.program import Program
from ..sizes import SizeSet
from ..steps import from_options, lightning
from ..steps.replicas import Spread, is_stock, tells_its_replicas
from ..steps.stepper import Step, Stepper
from . import first_runs, support
from .axes import OtherAxes, axes_of_data, axes_of_example
from .options import Checked, Options, validate
from .settling import Settled, refusing_a_lost_device

POLICY = Policy()
DEFAULT_BATCH = 256
_LIKELY_EXAMPLES = (2, 4, 8, 1)  # sizes at which an example function is tried


class Length(NamedTuple):
    """How long a trainer's run is. None is no limit."""

    batches: int | None = None  # of each epoch
    steps: int | None = None  # in all


def prepare(model: Any, example: Any, options: Options, length: Length | None = None) -> Job:
    """Call this inside `sandbox.isolated`: it may run the model. Raises Unavailable if this torch allows no run."""
    if not isinstance(model, nn.Module):
        hint = "make an instance of it" if isinstance(model, type) else "wrap it in an nn.Module"
        raise UsageTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}: {hint}")
    checked, length = validate(options), length or Length()
    if checked.axes and options.get("batch") is None and not is_loader(example):
        require_small_enough({BATCH_AXIS: SizeSet(range(1, DEFAULT_BATCH + 1)), **checked.axes})
    if private.is_sharded(model):
        raise UsageError("the model's weights are sharded; call fxguard.check or fxguard.transform before they are")
    support.require_for(model)
    clock = Clock(checked.time_limit)
    wrapper = private.uncompiled(model)
    inner, prefix, wrapper_replicas = unwrap(wrapper)
    replicas = checked.replicas or wrapper_replicas
    step, modes = _step_and_modes(inner, example, options, checked.mode)
    support.try_features_of_runs(modes, has_replicas(inner, replicas))
    dim = vars(wrapper).get("dim") if isinstance(wrapper, nn.DataParallel) else None
    with refusing_a_lost_device():
        data = loaders.read(example, length.batches, POLICY, clock) if is_loader(example) else None
        order = _order(example, data, options.get("batch"), clock)
    if isinstance(step, lightning.LightningStep) and order:
        step.follow(order.runs)
    likely_sizes = _likely_sizes(checked, order)

    def settle(data: Data | None) -> tuple[OtherAxes, Settled]:
        with refusing_a_lost_device():
            if data:
                input_forms = forms.of_data(data, inner, options, step, POLICY)
                count = len(order.sizes if order else checked.requested or range(DEFAULT_BATCH))
                axes = axes_of_data(input_forms, data, options, checked.axes, count, POLICY)
            else:
                axes = axes_of_example(example, options, checked.axes or {}, step, likely_sizes, dim)
        input_forms = first_runs.that_fit_the_signature(inner, axes.input_forms)
        subject, axis = inner, _scatter_axis(wrapper, input_forms[0].examples[0])
        if step:
            is_wrapped = inner is not wrapper or replicas > 1
            subject = from_options.stepper_of(inner, step, Spread(replicas, axis or 0) if is_wrapped else None)
        program = Program(
            subject, input_forms[0].examples[0], modes[0], Placement(placement.CPU), POLICY, locate.caller()
        )
        if not program.is_meta and any(t.is_meta for t in tensors(program.example.inputs)):
            raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
        settled = Settled(program, checked.device, inner is not wrapper and bool(vars(wrapper).get("device_ids")))
        settled.run(input_forms, modes, [size for size in likely_sizes if size < POLICY.shown_at])
        return axes, settled

    axes, settled = settle(data)
    if data and (sifted := settled.sifted(data, clock)):
        data = sifted
        axes, settled = settle(data)
    program = settled.program
    requested = checked.requested or SizeSet(range(1, max(DEFAULT_BATCH, program.example.size) + 1))
    shares_statistics = replicas > 1 and tells_its_replicas(wrapper)
    sizes = Batches(
        requested, 1 if step else replicas, checked.epoch, _scatter_axis(wrapper, program.example), shares_statistics,
        checked.epoch.runs if checked.epoch else (), length.steps,
    )  # fmt: skip
    if order:
        sizes = replace(sizes, requested=order.sizes, epoch=order.epoch, runs=order.runs)
        settled.notes += filter(None, [order.doubt])
    parity_on_gpu = checked.device is None and not program.placement.gpu and torch.cuda.is_available()
    places = Places(program.module(""), program.origin)
    return Job(
        program.module(""), program.model if isinstance(program.model, Stepper) else None, prefix, program.example,
        data, sizes, axes.space(program.example, sizes, POLICY), modes, program.placement, parity_on_gpu,
        checked.target, checked.rules, clock, POLICY, checked.budget, program.origin, places,
        Accepting(places, checked.accept, checked.accept_in_project), tuple(settled.notes), tuple(settled.errors),
        settled.installed, program.written,
    )  # fmt: skip


def _step_and_modes(
    model: nn.Module, example: Any, options: Options, mode: str
) -> tuple[Step | None, tuple[bool, ...]]:
    step = from_options.step_of(model, options.get("loss"), options.get("step"))
    modes = {"both": (True, False), "train": (True,), "eval": (False,)}[mode]
    if step is None and is_loader(example) and (own := lightning.modes_with_a_step(model, modes)):
        return lightning.LightningStep(), own
    return step, (model.training, not model.training) if step is None and mode == "both" else modes


def _order(example: Any, data: Data | None, batch: Any, clock: Clock) -> Order | None:
    """Of the loader that gives the sizes, if one does."""
    if data and (batch is None or batch is example):
        return data.order
    return loaders.sizes_of(batch, POLICY, clock) if is_loader(batch) else None


def _likely_sizes(checked: Checked, order: Order | None) -> tuple[int, ...]:
    requested = order.sizes if order else checked.requested
    ends = (requested.first, requested.last) if requested and requested.last <= POLICY.largest_example else ()
    return tuple(dict.fromkeys((*_LIKELY_EXAMPLES, *(ends[:1] if checked.axes else ends))))  # each at several lengths


def unwrap(model: nn.Module) -> tuple[nn.Module, str, int]:
    """The model inside a parallel wrapper, its path, and the number of replicas that the wrapper makes."""
    if isinstance(model, nn.DataParallel):
        return model.module, "module", max(len(model.device_ids), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, "module", 1
    return model, "", 1


def _scatter_axis(wrapper: nn.Module, example: Example) -> int | None:
    """The axis that DataParallel cuts. None for a subclass with its own input_forms; with no wrapper, that of the batch."""
    if isinstance(wrapper, nn.DataParallel):
        return vars(wrapper).get("dim", 0) if is_stock(wrapper) else None
    return next(iter(example.axes.values()), 0)
