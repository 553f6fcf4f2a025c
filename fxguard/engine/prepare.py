"""Turn a loop into a job: find the model inside any wrapper, its step, its example, the sizes, and where it runs."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.data import default_collate

from ..batches import Batches
from ..contract.loader import LoaderFacts
from ..core import models, private
from ..core.clock import Clock
from ..core.location import Location
from ..core.policy import Policy
from ..core.tree import tensors
from ..diagnose.accepting import Accepting
from ..diagnose.job import Job, has_replicas
from ..diagnose.places import Places
from ..errors import UsageError
from ..grid import BATCH_AXIS, require_small_enough
from ..inputs import forms, placement
from ..inputs.example import Example
from ..inputs.loader import coverage
from ..inputs.loader import data as loaders
from ..inputs.loader.data import Data
from ..inputs.loader.order import Order, is_loader, refuse_a_wrapper
from ..inputs.placement import Placement
from ..record import locate
from ..record.program import Program
from ..sizes import SizeSet
from ..steps import from_options, lightning
from ..steps.replicas import Spread, is_stock, tells_its_replicas
from ..steps.stepper import Step, Stepper
from . import first_runs, support
from .axes import OtherAxes, axes_of_data, axes_of_example
from .loop import Loop
from .options import DEFAULT_BATCH, CheckedOptions, Options
from .settling import Settled, refusing_a_lost_device

_LIKELY_EXAMPLES = (2, 4, 8, 1)  # sizes at which an example function is tried
_MODES = {"both": (True, False), "train": (True,), "eval": (False,)}


class Preparation:
    """Make it inside `sandbox.isolated`, since it runs the model. Raises Unavailable if this torch allows no run."""

    def __init__(
        self, model: nn.Module, loop: Loop, options: Options, checked: CheckedOptions, policy: Policy, clock: Clock
    ) -> None:
        """`model` is the loop's models as one module."""
        self.loop, self.options, self.checked, self.policy, self.clock = loop, options, checked, policy, clock
        if checked.axes and options.get("batch") is None and not is_loader(loop.batches):
            require_small_enough({BATCH_AXIS: SizeSet(range(1, DEFAULT_BATCH + 1)), **checked.axes})
        refuse_a_wrapper(loop.batches)
        if private.is_sharded(model):
            raise UsageError("the model's weights are sharded; call fxguard.check or fxguard.transform before they are")
        support.require_for(model)
        self.wrapper = private.uncompiled(model)
        self.model, self.prefix, wrapper_replicas = _unwrap(self.wrapper)
        self.replicas = loop.replicas or checked.replicas or wrapper_replicas
        self.step, self.modes = self._step_and_modes()
        support.try_features_of_runs(self.modes, has_replicas(self.model, self.replicas))

    def job(self) -> Job:
        """Read any loader, make the first runs, and return the job that they have settled."""
        with refusing_a_lost_device():
            data = self._read_data()
            order = self._order(data)
        if isinstance(self.step, lightning.LightningStep) and order:
            self.step.follow(order.runs)
        axes, settled = self._settle(data, order)
        if data and (sifted := settled.sifted(data, self.clock)):
            data = sifted
            axes, settled = self._settle(data, order)
        program, checked = settled.program, self.checked
        batches, places = self._batches(program.example, order), Places(program.module(""), program.origin)
        return Job(
            name=models.name_of(program.module("")),
            model=program.module(""),
            stepper=program.model if isinstance(program.model, Stepper) else None,
            prefix=self.prefix,
            example=program.example,
            data=data,
            loader=self._facts(data, program.origin),
            batches=batches,
            space=axes.space(program.example, batches, self.policy),
            modes=self.modes,
            placement=program.placement,
            parity_on_gpu=checked.device is None and not program.placement.gpu and torch.cuda.is_available(),
            target=checked.target,
            rules=checked.rules,
            clock=self.clock,
            policy=self.policy,
            origin=program.origin,
            places=places,
            accepting=Accepting(places, checked.accept, checked.accept_in_project),
            notes=(*settled.notes, *([order.doubt] if order and order.doubt else [])),
            errors=tuple(settled.errors),
            installed=settled.installed,
            written=program.written,
        )

    def _step_and_modes(self) -> tuple[Step | None, tuple[bool, ...]]:
        """Return the step, if there is one, and `training` for each mode. The example must run in the first mode."""
        loop, model = self.loop, self.model
        if isinstance(model, models.ModelGroup) and not (loop.step or self.options.get("step")):
            raise UsageError("several models need a step that says how they work together: pass step=fn(models, batch)")
        step = loop.step or from_options.step_of(model, self.options.get("loss"), self.options.get("step"))
        modes = _MODES[self.checked.mode] if loop.training is None else (loop.training,)
        if step is None and is_loader(loop.batches) and (own := lightning.modes_with_a_step(model, modes)):
            return lightning.LightningStep(), own
        if step is None and len(modes) > 1:
            return None, (model.training, not model.training)
        return step, modes

    def _read_data(self) -> Data | None:
        if not is_loader(self.loop.batches):
            return None
        policy = replace(self.policy, read_bytes=self.checked.read_bytes or self.policy.read_bytes)
        return loaders.read(self._to_read(self.loop.batches), self.loop.length.batches, policy, self.clock)

    def _to_read(self, loader: Any) -> Any:
        """An evaluation with no batch is a finding, so the rest is checked with the batch that it drops."""
        counted = coverage.of(loader)
        is_empty = counted is not None and not counted.given
        return coverage.with_its_last_batch(loader) if is_empty and self.modes == (False,) else loader

    def _facts(self, data: Data | None, origin: Location | None) -> LoaderFacts:
        batch = self.options.get("batch")
        loader = self.loop.batches if batch is None else batch
        if not is_loader(loader):
            return LoaderFacts()
        facts = LoaderFacts(None if self.loop.length.batches else coverage.of(loader), line=origin)
        if data is None or loader is not self.loop.batches or loader.collate_fn is default_collate:
            return facts
        odd = loaders.odd_batches(data, self.policy)
        return replace(facts, odd_batches=odd, collate=locate.definition(loader.collate_fn, origin))

    def _order(self, data: Data | None) -> Order | None:
        """Return the order of the loader that gives the sizes, if one does."""
        batch = self.options.get("batch")
        if data and (batch is None or batch is self.loop.batches):
            return data.order
        return loaders.sizes_of(self._to_read(batch), self.policy, self.clock) if is_loader(batch) else None

    def _settle(self, data: Data | None, order: Order | None) -> tuple[OtherAxes, Settled]:
        """List the ways to pass the example to the model, and find by running it which one is right, and where."""
        likely_sizes = self._likely_sizes(order)
        with refusing_a_lost_device():
            axes = self._axes(data, order, likely_sizes)
        input_forms = first_runs.that_fit_the_signature(self.model, axes.input_forms)
        example, is_wrapped = input_forms[0].examples[0], self.model is not self.wrapper
        subject = self.model
        if self.step:
            has_wrapper = is_wrapped or self.replicas > 1
            spread = Spread(self.replicas, self._scatter_axis(example) or 0) if has_wrapper else None
            subject = from_options.stepper_of(self.model, self.step, spread)
        program = Program(subject, example, self.modes[0], Placement(placement.CPU), self.policy, locate.caller())
        if not program.is_meta and any(tensor.is_meta for tensor in tensors(example.inputs)):
            raise UsageError("the example is on the meta device but the model is not: pass an example with real values")
        settled = Settled(program, self.checked.device, is_wrapped and bool(vars(self.wrapper).get("device_ids")))
        settled.run(input_forms, self.modes, likely_sizes)
        return axes, settled

    def _axes(self, data: Data | None, order: Order | None, likely_sizes: tuple[int, ...]) -> OtherAxes:
        options, checked = self.options, self.checked
        if data is None:
            dim = vars(self.wrapper).get("dim") if isinstance(self.wrapper, nn.DataParallel) else None
            return axes_of_example(self.loop.batches, options, checked.axes or {}, self.step, likely_sizes, dim)
        input_forms = forms.of_data(data, self.model, options, self.step, self.policy)
        count = len(order.sizes if order else checked.requested or range(DEFAULT_BATCH))
        return axes_of_data(input_forms, data, options, checked.axes, count, self.policy)

    def _likely_sizes(self, order: Order | None) -> tuple[int, ...]:
        """Return the sizes at which an example function is tried: some small ones, and the ends of the range."""
        requested = order.sizes if order else self.checked.requested
        ends = [requested.first, requested.last] if requested and requested.last <= self.policy.largest_example else []
        if self.checked.axes:
            ends = ends[:1]  # each is tried at several lengths
        return tuple(dict.fromkeys((*_LIKELY_EXAMPLES, *ends)))

    def _batches(self, example: Example, order: Order | None) -> Batches:
        epoch = self.checked.epoch
        batches = Batches(
            requested=self.checked.requested or SizeSet(range(1, max(DEFAULT_BATCH, example.size) + 1)),
            replicas=1 if self.step else self.replicas,
            epoch=epoch,
            dim=self._scatter_axis(example),
            shares_statistics=self.replicas > 1 and tells_its_replicas(self.wrapper),
            runs=epoch.runs if epoch else (),
            most_steps=self.loop.length.steps,
        )
        return replace(batches, requested=order.sizes, epoch=order.epoch, runs=order.runs) if order else batches

    def _scatter_axis(self, example: Example) -> int | None:
        """Return the axis that DataParallel cuts, or with no wrapper the batch's. None for a subclass's own ways."""
        if isinstance(self.wrapper, nn.DataParallel):
            return vars(self.wrapper).get("dim", 0) if is_stock(self.wrapper) else None
        return next(iter(example.axes.values()), 0)


def _unwrap(model: nn.Module) -> tuple[nn.Module, str, int]:
    """Return the model inside a parallel wrapper, its path, and the number of replicas that the wrapper makes."""
    if isinstance(model, nn.DataParallel):
        return model.module, "module", max(len(model.device_ids), 1)
    if isinstance(model, nn.parallel.DistributedDataParallel):
        return model.module, "module", 1
    return model, "", 1
