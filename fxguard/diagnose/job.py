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
from ..contract.records import Case, Trace, values_in
from ..core import private
from ..core.clock import Clock
from ..core.location import Location
from ..core.policy import Policy
from ..core.tree import children, input_name, leaves, tensors
from ..emit import plan
from ..errors import UsageError, UsageTypeError
from ..repair import Repair, Site
from ..run import locate, machine, placement, sandbox
from ..run.example import Example, readings_of
from ..run.memory import Budget
from ..run.placement import Placement
from ..run.program import Program
from ..run.real import run_real
from ..run.replicas import is_stock, tells_its_replicas
from ..sizes import SizeSet
from .options import Options, validate

POLICY = Policy()
_DEFAULT_BATCH = 256
_LIKELY_EXAMPLES = (2, 4, 8, 1)  # sizes at which an example function is tried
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
    clock: Clock  # runs from the start of the call
    policy: Policy
    budget: Budget | None
    origin: Location | None
    notes: tuple[str, ...]
    errors: tuple[str, ...]  # fxguard's own, while it settled this
    installed: frozenset[tuple[Site, type[Repair]]]  # the repairs that the model already has
    written: set[int]  # see Program

    def path_of(self, module: str) -> str:
        """The path that one of this model's modules has in the caller's."""
        return ".".join(filter(None, (self.prefix, module)))

    def program(self, training: bool) -> Program:
        return Program(
            self.model, self.example, training, self.placement, self.policy, self.origin,
            shares_statistics=self.batches.shares_statistics, written=self.written, clock=self.clock,
        )  # fmt: skip


def prepare(model: Any, example: Any, options: Options) -> Job:
    """Call this inside `sandbox.isolated`: it may run the model."""
    if not isinstance(model, nn.Module):
        hint = "make an instance of it" if isinstance(model, type) else "wrap it in an nn.Module"
        raise UsageTypeError(f"model must be a torch.nn.Module, got {type(model).__name__}: {hint}")
    checked = validate(options)
    clock = Clock(checked.time_limit)
    wrapper = private.uncompiled(model)
    inner, prefix, wrapper_replicas = unwrap(wrapper)
    requested, replicas = checked.requested, checked.replicas or wrapper_replicas
    modes = {"both": (inner.training, not inner.training), "train": (True,), "eval": (False,)}[checked.mode]
    dim = vars(wrapper).get("dim") if isinstance(wrapper, nn.DataParallel) else None
    likely = list(_LIKELY_EXAMPLES)
    if requested and requested.last <= POLICY.largest_example:
        likely += [requested.first, requested.last]
    with _refusing_a_lost_device():
        readings = readings_of(
            example, options.get("example_kwargs"), options.get("batch_dim"), tuple(dict.fromkeys(likely)), dim
        )
    program = Program(inner, readings[0], modes[0], Placement(placement.CPU), POLICY, locate.caller())
    if not program.is_meta and any(t.is_meta for t in tensors(program.example.inputs)):
        raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
    wrapper_moves = inner is not wrapper and bool(vars(wrapper).get("device_ids"))
    choices = placement.candidates(inner, program.example.inputs, checked.device, wrapper_moves)
    program, notes, errors, installed = replace(program, placement=choices[0]), [], [], []
    with _refusing_a_lost_device():
        machine.ask(choices[0].gpu)  # an earlier error in this process must not be blamed on the model
        try:
            with machine.own_code():
                notes += _isolate(program)
                installed += [(site, type(repair)) for site, repair in plan.installed(inner)]
                program = _placed(program, choices, modes)
                if program.is_lazy:  # the caller's stays lazy
                    program = replace(program, model=program.try_forward()[0])
                program = replace(program, example=_choose_reading(program, readings))
        except machine.OutOfMemory:  # the sweep will run out too, and say so
            pass
        except machine.OwnError as error:
            errors.append(machine.reason(error, "preparing the model"))
    if program.placement.moves_weights and not choices[0].moves_weights:
        notes.append(f"Checked on {program.device}, since the example does not run with the model on the CPU.")
    requested = requested or SizeSet(range(1, max(_DEFAULT_BATCH, program.example.size) + 1))
    shares_statistics = replicas > 1 and tells_its_replicas(wrapper)
    sizes = Batches(requested, replicas, checked.epoch, _scatter_axis(wrapper, program.example), shares_statistics)
    parity_on_gpu = checked.device is None and not program.placement.gpu and torch.cuda.is_available()
    return Job(
        program.model, prefix, program.example, sizes, modes, program.placement, parity_on_gpu, checked.target,
        checked.rules, clock, POLICY, checked.budget, program.origin, tuple(notes), tuple(errors),
        frozenset(installed), program.written,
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


def _isolate(program: Program) -> list[str]:
    """Keep the weights that no guard can watch from being lent. Gives a note on the state that runs cannot copy."""
    objects = {input_name(path): leaf for path, leaf in leaves(program.example.inputs)}
    shared, exposed = sandbox.reach({"": program.model, **objects})
    program.written.update(exposed)
    if not shared:
        return []
    more = f" and {len(shared) - _MOST_NAMES} more" if len(shared) > _MOST_NAMES else ""
    return [f"Not isolated, so a run that uses one may have changed it: {', '.join(shared[:_MOST_NAMES])}{more}."]


def _placed(program: Program, choices: list[Placement], modes: tuple[bool, ...]) -> Program:
    """The program at the first placement where the example runs in each mode; failing that, in the first mode."""
    if len(choices) == 1 or program.is_meta:
        return program
    best, obstacle = program.at_first_of(choices)
    if obstacle or len(modes) == 1:
        return best
    other, obstacle = replace(program, training=modes[1]).at_first_of(choices[choices.index(best.placement) :])
    if obstacle or other.placement == best.placement:
        return best
    moved, obstacle = program.at_first_of([other.placement])
    return best if obstacle else moved


def _scatter_axis(wrapper: nn.Module, example: Example) -> int | None:
    """The axis that DataParallel cuts. None for a subclass with its own ways; with no wrapper, that of the batch."""
    if isinstance(wrapper, nn.DataParallel):
        return vars(wrapper).get("dim", 0) if is_stock(wrapper) else None
    return next(iter(example.axes.values()), 0)


def _choose_reading(program: Program, readings: list[Example]) -> Example:
    if len(readings) == 1 or program.is_meta:
        return readings[0]

    def run(example: Example, size: int) -> Trace:
        return run_real(replace(program, example=example), Case(size))

    if readings[0].function:
        return next((example for example in readings if not run(example, example.size).error), readings[0])
    # A list of tensors holds samples, unless the model takes a longer first axis and ignores the list's length.
    as_samples, as_batches = readings
    longer = run(as_samples, as_samples.size + 1)
    lengths = [v.shape[0] for _, v in values_in(longer.output) if v.rank] + [len(children(longer.output) or ())]
    if not longer.error and (longer.size in lengths or not any(v.rank for _, v in values_in(longer.output))):
        return as_samples
    return as_samples if run(as_batches, as_batches.size + 1).error else as_batches
