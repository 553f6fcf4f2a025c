"""The model under study, with everything needed to run it once."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from .. import grid
from ..contract.records import Case
from ..core import private, tree
from ..core.clock import Clock
from ..core.location import Location
from ..core.policy import Policy
from ..core.progress import progress
from ..core.tree import Inputs
from ..emit.names import original_class
from ..emit.patch import install
from ..emit.plan import obstacle
from ..errors import describe
from ..grid import Lengths
from ..inputs.example import Example, fresh
from ..inputs.placement import Placement
from ..isolate import machine, sandbox
from ..isolate.copier import Copier
from ..isolate.weights import Spoilt, Weights
from ..repair import OUTSIDE, Plan, Repair, Site
from ..steps import quiet_trainer, replicas
from ..steps.moves import Move
from ..steps.stepper import Stepper
from .locate import definition
from .step import ForwardOnly, take_step

_MOST_RESTARTS = 3  # of one run, before it copies every tensor; each may show only one more that is written to
T = TypeVar("T")
Work = Callable[[nn.Module, Inputs, Weights], T]


@dataclass(frozen=True)
class Program:
    model: nn.Module  # with a loss or a step, a Stepper
    example: Example
    training: bool
    placement: Placement
    policy: Policy
    origin: Location | None = None  # the line to blame where the model has no code of the user's
    plan: Plan = ()
    shares_statistics: bool = False  # see Batches
    written: set[int] = field(default_factory=set)  # the caller's storages that runs write to, which are never lent
    clock: Clock = field(default_factory=lambda: Clock(math.inf))
    prepare: Callable[[nn.Module], None] | None = None  # is shown each copy just before it runs

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @property
    def usual_move(self) -> Move | None:
        """How the job's trainer moves a batch to the GPU. None if only runs can tell."""
        return self.model.step.move(self.model.model) if isinstance(self.model, Stepper) else None

    @cached_property
    def is_meta(self) -> bool:
        return any(t.is_meta for t in (*self.model.parameters(), *self.model.buffers()))

    @property
    def is_lazy(self) -> bool:
        return any(map(nn.parameter.is_lazy, (*self.model.parameters(), *self.model.buffers())))

    @cached_property
    def modules(self) -> dict[str, nn.Module]:
        """By path. `get_submodule` raises in a scripted module."""
        return dict(self.model.named_modules(remove_duplicate=False))

    def module(self, path: str) -> nn.Module:
        """Return the module at a path; for one that the model adds while it runs, the nearest around it."""
        while path not in self.modules:
            path = path.rpartition(".")[0]
        return self.modules[path]

    @cached_property
    def obstacle(self) -> Callable[[Site], str]:
        """Says why no repair can be put at a site, or nothing if one can."""
        return cache(lambda site, model=self.model: obstacle(model, site, Repair()))

    def with_repairs(self, plan: Plan) -> Program:
        return replace(self, plan=(*self.plan, *plan))

    def location(self, module: str = "") -> Location:
        """Return where a module's forward is defined. For the whole, with a step, where that is."""
        if isinstance(self.model, Stepper) and module in ("", OUTSIDE):
            return definition(self.model.step.code(self.model.model, self.training), self.origin)
        return definition(inspect.getattr_static(original_class(self.module(module)), "forward", None), self.origin)

    def inputs(self, case: Case) -> Inputs:
        if case.lengths and self.example.axis_layout:
            return self.placement.inputs(self.example.axis_layout.make(case.size, dict(case.lengths)))
        if case.samples and self.example.of_samples:
            return self.placement.inputs(self.example.of_samples(case.samples, case.seed))
        return self.placement.inputs(self.example.at(case.size, case.rows))

    def earlier_inputs(self, case: Case) -> list[Inputs]:
        """Return the inputs of the steps that come before the case's own. Steps of one size share theirs."""

        def of_size(size: int) -> Inputs:
            rows, first = self.example.size, self.example.first_samples
            if size == len(first):
                return self.inputs(Case(size, samples=first))
            can_vary = self.example.regular and size <= rows  # no job sees the very same batch twice in a row
            return self.inputs(Case(size, tuple(range(rows, rows + size)) if can_vary else None))

        by_size = {size: of_size(size) for size in set(case.before)}
        return [by_size[size] for size in case.before]

    @contextlib.contextmanager
    def faked(
        self, substitute: Callable[[torch.Tensor], torch.Tensor], inputs: Inputs
    ) -> Iterator[tuple[nn.Module, Inputs]]:
        """Yield a copy of the model on fake tensors, with the plan's repairs and in the mode under study."""
        copier = Copier(substitute)
        copier.is_real = False
        model, inputs = self._copy(copier, inputs)
        with self.placement.redirecting(), sandbox.running_on_fakes(copier), self._ready(model):
            yield model, inputs

    def execute(self, case: Case, work: Work[T], inputs: Inputs | None = None, is_original: bool = True) -> T:
        """Give `work` a real copy of the model, ready to run. It is called again if it writes to a lent weight.

        `inputs` are used in place of new ones for the case. `is_original` says that `work` does not alter the model,
        so that a lost device is the model's own doing. Raises `machine.OutOfMemory` and `machine.DeviceLost`.
        """
        can_see_writes = private.WATCHING_OPERATORS.works and (not self.training or private.WATCHING_BACKWARD.works)
        for attempt in itertools.count():
            weights = Weights(self.written, self.device if self.placement.moves_weights else None)
            weights.lends = can_see_writes and attempt < _MOST_RESTARTS
            try:
                with machine.watching():
                    result = self._execute_once(fresh(inputs) if inputs else self.inputs(case), work, weights)
                if not weights.spoilt:
                    return result
            except Spoilt:
                continue
            except machine.DeviceLost as lost:
                lost.size, lost.lengths, lost.training = case.size, case.lengths, self.training
                lost.by_original = is_original and not self.plan and not case.force
                raise
            finally:
                weights.release()
        raise AssertionError

    def _execute_once(self, inputs: Inputs, work: Work[T], weights: Weights) -> T:
        copier = Copier(weights.substitute, weights.substitute_unmoved)
        model, inputs = self._copy(copier, inputs)
        with self.placement.active(), sandbox.running_for_real(copier, weights, self.placement.gpu), self._ready(model):
            return work(model, inputs, weights)

    def _copy(self, copier: Copier, inputs: Inputs) -> tuple[nn.Module, Inputs]:
        model = copier.copy(self.model)
        for table in private.global_hook_tables():
            copier.names.add_entries(table, "a hook for every module")
        return model, with_own_objects(inputs, copier)

    @contextlib.contextmanager
    def _ready(self, model: nn.Module) -> Iterator[None]:
        install(model, self.plan)
        replicas.run_in_turn(model)
        quiet_trainer.quieten(model)
        # A model that is in the mode is left as it stands, so that frozen layers stay frozen. A step has its own say.
        if isinstance(model, Stepper) or model.training != self.training:
            model.train(self.training)
        replicas.keep_from_waiting(model, self.shares_statistics)
        for module in model.modules():
            if isinstance(module, nn.RNNBase):
                vars(module)["flatten_parameters"] = _leave_weights_as_they_are
            if self.placement.moves_weights:
                quiet_trainer.tell_device(module, self.device)
        if isinstance(model, Stepper):
            model.watch_gradients()
        if self.prepare:
            self.prepare(model)
        try:
            with torch.set_grad_enabled(self.training):
                yield
        finally:  # free the gradients now: cycles would keep them until the next collection
            nn.Module.zero_grad(model)

    def try_forward(self, case: Case | None = None) -> tuple[nn.Module, str]:
        """Run a forward on the example, or in another case. Returns the model, and why the forward failed if it did.

        A lazy model has no shapes until it has run, so what is given for it is the copy that has.
        """
        case = case or Case(self.example.size)

        def forward(copy: nn.Module, inputs: Inputs, _: Weights) -> tuple[nn.Module, str]:
            error = take_step(copy, inputs, case, ForwardOnly()).error
            return copy if self.is_lazy and not error else self.model, error

        try:
            return self.execute(case, forward)
        except machine.OutOfMemory as error:
            return self.model, str(error)
        except (RuntimeError, NotImplementedError) as error:  # a tensor that cannot be moved
            return self.model, describe(error)

    def announce(self, size: int, lengths: Lengths = ()) -> None:
        mode = "training" if self.training else "eval"
        progress.debug("%s, %s", grid.spell(size, lengths), mode, extra={"size": size, "lengths": lengths})


def _leave_weights_as_they_are() -> None:
    """Do nothing, in place of `flatten_parameters`.

    With cuDNN that asks for addresses, which counts as reading data.
    """


def own_copy(inputs: Inputs) -> Inputs:
    """Return a copy of the inputs for a further step within one run, which may write to them."""
    return with_own_objects(fresh(inputs), Copier(lambda tensor: tensor.detach().clone()))


def with_own_objects(inputs: Inputs, copier: Copier) -> Inputs:
    """Return the inputs with copies of their other objects, such as a cache. Their tensors are fresh already."""

    def own(_: tree.Path, leaf: Any) -> Any:
        return leaf if isinstance(leaf, (torch.Tensor, PackedSequence)) else copier.copy(leaf)

    return tree.map_leaves(own, inputs, whole=PackedSequence)
