"""Settle what is to be checked: the model inside any wrapper, its step, its example, the sizes, and where it runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from ..batches import Batches
from ..contract.faults import Rule
from ..core import private
from ..core.clock import Clock
from ..core.location import Location
from ..core.policy import Policy
from ..core.tree import tensors
from ..errors import UsageError, UsageTypeError
from ..grid import BATCH_AXIS, require_small_enough
from ..loader import data as loaders
from ..loader.data import Data
from ..loader.order import Order, is_loader
from ..repair import Repair, Site
from ..run import lightning, locate, placement, steps
from ..run.example import Example
from ..run.memory import Budget
from ..run.placement import Placement
from ..run.program import Program
from ..run.replicas import Spread, is_stock, tells_its_replicas
from ..run.stepper import OUTSIDE, Step, Stepper, is_outside
from ..sizes import SizeSet
from . import first_runs, readings, space, support
from .accepting import Accepting
from .options import Checked, Options, validate
from .places import Places
from .settling import Settled, refusing_a_lost_device
from .space import OtherAxes, Space

POLICY = Policy()
DEFAULT_BATCH = 256
_LIKELY_EXAMPLES = (2, 4, 8, 1)  # sizes at which an example function is tried


class Length(NamedTuple):
    """How long a trainer's run is. None is no limit."""

    batches: int | None = None  # of each epoch
    steps: int | None = None  # in all


@dataclass(frozen=True)
class Job:
    model: nn.Module  # inside any parallel wrapper
    stepper: Stepper | None  # that model with its loss or step
    prefix: str  # its path within the caller's model
    example: Example
    data: Data | None  # if the example is a loader
    batches: Batches
    space: Space | None  # if other axes are checked too
    modes: tuple[bool, ...]  # `training` for each mode; the example must run in the first
    placement: Placement
    parity_on_gpu: bool  # the model is on the CPU, and a GPU is at hand
    target: str
    rules: list[Rule]
    clock: Clock  # runs from the start of the call
    policy: Policy
    budget: Budget | None
    origin: Location | None
    places: Places
    accepting: Accepting | None  # None counts every fault
    notes: tuple[str, ...]
    errors: tuple[str, ...]  # fxguard's own, while it settled this
    installed: frozenset[tuple[Site, type[Repair]]]  # the repairs that the model already has
    written: set[int]  # see Program

    @property
    def subject(self) -> nn.Module:
        """What a run calls."""
        return self.model if self.stepper is None else self.stepper

    @property
    def replicas(self) -> int:
        """A step sees the whole batch, so there `batches` has one replica, and the stepper has the rest."""
        return self.stepper.spread.replicas if self.stepper and self.stepper.spread else self.batches.replicas

    @property
    def has_replicas(self) -> bool:
        return _has_replicas(self.model, self.replicas)

    def path_of(self, module: str) -> str:
        """The path that one of this model's modules has in the caller's."""
        return ".".join(filter(None, (self.prefix, module)))

    def module_at(self, site: Site) -> str:
        """As a finding names it."""
        return OUTSIDE if is_outside(site) else self.path_of(site.module)

    def program(self, training: bool) -> Program:
        return Program(
            self.subject, self.example, training, self.placement, self.policy, self.origin,
            shares_statistics=self.batches.shares_statistics, written=self.written, clock=self.clock,
        )  # fmt: skip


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
    support.try_features_of_runs(modes, _has_replicas(inner, replicas))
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
                ways = readings.of_data(data, inner, options, step, POLICY)
                count = len(order.sizes if order else checked.requested or range(DEFAULT_BATCH))
                axes = space.of_data(ways, data, options, checked.axes, count, POLICY)
            else:
                axes = space.of_example(example, options, checked.axes or {}, step, likely_sizes, dim)
        ways = first_runs.that_fit_the_signature(inner, axes.ways)
        subject, axis = inner, _scatter_axis(wrapper, ways[0].examples[0])
        if step:
            is_wrapped = inner is not wrapper or replicas > 1
            subject = steps.stepper_of(inner, step, Spread(replicas, axis or 0) if is_wrapped else None)
        program = Program(subject, ways[0].examples[0], modes[0], Placement(placement.CPU), POLICY, locate.caller())
        if not program.is_meta and any(t.is_meta for t in tensors(program.example.inputs)):
            raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
        settled = Settled(program, checked.device, inner is not wrapper and bool(vars(wrapper).get("device_ids")))
        settled.run(ways, modes, [size for size in likely_sizes if size < POLICY.shown_at])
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


def _has_replicas(model: nn.Module, replicas: int) -> bool:
    """Whether DataParallel replicates the model, or a part of it."""
    return replicas > 1 or any(isinstance(module, nn.DataParallel) for module in model.modules())


def _step_and_modes(
    model: nn.Module, example: Any, options: Options, mode: str
) -> tuple[Step | None, tuple[bool, ...]]:
    step = steps.step_of(model, options.get("loss"), options.get("step"))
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
    """The axis that DataParallel cuts. None for a subclass with its own ways; with no wrapper, that of the batch."""
    if isinstance(wrapper, nn.DataParallel):
        return vars(wrapper).get("dim", 0) if is_stock(wrapper) else None
    return next(iter(example.axes.values()), 0)
