"""The model under study, with everything needed to run it once."""

from __future__ import annotations

import contextlib
import itertools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.utils.rnn import PackedSequence

from ..contract.records import Call, Case, Failure, Run
from ..core import tree
from ..core.location import Location
from ..emit.patch import install, original_class
from ..errors import describe
from ..repair import Plan, Site
from ..sizes import SizeSet
from . import finite, machine, replicas, sandbox, settings
from .copier import Copier
from .example import Example, Inputs
from .locate import definition
from .placement import Placement
from .recorder import Recorder
from .weights import Spoilt, Weights

_MOST_RESTARTS = 3  # of one run, before it copies every tensor; each may show only one more that is written to
T = TypeVar("T")
Work = Callable[[nn.Module, Inputs, Weights], T]

#: Gets a debug record as each run starts. One for the whole model has a `size` attribute.
progress = logging.getLogger("fxguard.progress")
# Ops whose backward takes every size that their forward takes, and has no pole where the forward is finite.
_TAME = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "matmul", "embedding", "batch_norm", "group_norm",
    "layer_norm", "relu", "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "leaky_relu", "sigmoid", "tanh",
    "dropout", "max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "interpolate", "pad", "add", "add_", "sub", "mul",
    "mean", "cat", "view", "reshape", "flatten", "permute", "transpose", "contiguous", "expand", "unsqueeze", "chunk",
    "unbind", "__getitem__", "softmax", "scaled_dot_product_attention", "multi_head_attention_forward", "_assert",
})  # fmt: skip


@dataclass(frozen=True)
class Subject:
    model: nn.Module
    example: Example
    training: bool
    placement: Placement
    origin: Location | None = None  # the line to blame where the model has no code of the user's
    plan: Plan = ()
    shares_statistics: bool = False  # see Batches
    written: set[int] = field(default_factory=set)  # the caller's storages that runs write to, which are never lent

    @property
    def device(self) -> torch.device:
        return self.placement.device

    @cached_property
    def is_meta(self) -> bool:
        return any(t.is_meta for t in (*self.model.parameters(), *self.model.buffers()))

    def with_repairs(self, plan: Plan) -> Subject:
        return replace(self, plan=(*self.plan, *plan))

    def location(self, module: str = "") -> Location:
        """Where a module's forward is defined."""
        return definition(original_class(self.model.get_submodule(module)).forward, self.origin)

    def inputs(self, case: Case) -> Inputs:
        return self.placement.inputs(self.example.at(case.size, case.rows))

    @contextlib.contextmanager
    def faked(
        self, substitute: Callable[[torch.Tensor], torch.Tensor], inputs: Inputs
    ) -> Iterator[tuple[nn.Module, Inputs]]:
        """A copy of the model on fake tensors, with the plan's repairs and in the mode under study."""
        copier = Copier(substitute)
        model, inputs = self._copy(copier, inputs)
        with sandbox.running(copier), self._ready(model):
            for module in model.modules():
                if isinstance(module, nn.RNNBase):  # on CUDA it asks for the weights' addresses, and changes no shape
                    vars(module)["flatten_parameters"] = lambda: None
            yield model, inputs

    def execute(self, size: int, inputs: Callable[[], Inputs], work: Work[T], is_original: bool = True) -> T:
        """Give `work` a real copy of the model, ready to run. It is called again if it writes to a lent weight.

        Raises `machine.OutOfMemory` and `machine.DeviceLost`. `is_original` says that `work` does not alter the model
        or its values, so that a lost device is the model's own doing.
        """
        for attempt in itertools.count():
            weights = Weights(self.written, self.device if self.placement.moves_weights else None)
            weights.lends = attempt < _MOST_RESTARTS
            try:
                with machine.watching():
                    result = self._execute_once(inputs, work, weights)
                if not weights.spoilt:
                    return result
            except Spoilt:
                continue
            except machine.DeviceLost as lost:
                lost.size, lost.training, lost.by_original = size, self.training, is_original and not self.plan
                raise
            finally:
                weights.release()
        raise AssertionError

    def _execute_once(self, inputs: Callable[[], Inputs], work: Work[T], weights: Weights) -> T:
        copier = Copier(weights.substitute)
        model, given = self._copy(copier, inputs())
        with self.placement.active(), sandbox.running_for_real(copier, weights, self.placement.gpu), self._ready(model):
            return work(model, given, weights)

    def _copy(self, copier: Copier, inputs: Inputs) -> tuple[nn.Module, Inputs]:
        """The tensors among the inputs are fresh already. Other objects there, such as a cache, are copied."""

        def own(_: tree.Path, leaf: Any) -> Any:
            return leaf if isinstance(leaf, (torch.Tensor, PackedSequence)) else copier.copy(leaf)

        return copier.copy(self.model), tree.map_leaves(own, inputs, whole=PackedSequence)

    @contextlib.contextmanager
    def _ready(self, model: nn.Module) -> Iterator[None]:
        install(model, self.plan)
        replicas.run_in_turn(model)
        sandbox.set_mode(model, self.training, self.shares_statistics)
        try:
            with torch.set_grad_enabled(self.training):
                yield
        finally:  # free the gradients now: cycles would keep them until the next collection
            nn.Module.zero_grad(model)

    def at_first_of(self, placements: Sequence[Placement]) -> tuple[Subject, str]:
        """The subject at the first placement where the example runs; if there is none, at the first, and why."""
        subjects = [replace(self, placement=placement) for placement in placements]
        obstacles = []
        for subject in subjects:
            obstacles.append(subject._obstacle())
            if not obstacles[-1]:
                return subject, ""
        return subjects[0], obstacles[0]

    def _obstacle(self) -> str:
        """Why a forward on the example cannot run, or nothing if it can."""

        def forward(model: nn.Module, inputs: Inputs, _: Weights) -> str:
            try:
                model(*inputs[0], **inputs[1])
            except Exception as error:
                machine.raise_if_machines(error)
                return describe(error)
            return ""

        try:
            return self.execute(self.example.size, lambda: self.inputs(Case(self.example.size)), forward)
        except machine.OutOfMemory as error:
            return str(error)
        except (RuntimeError, NotImplementedError) as error:  # a tensor that cannot be moved
            return describe(error)

    def announce(self, size: int) -> None:
        mode = "training" if self.training else "eval"
        progress.debug("batch %d, %s", size, mode, extra={"size": size})

    def run(self, case: Case, *, thorough: bool = False, brief: bool = False, is_bad: Any = None) -> Run:
        """Run for real. A thorough run also looks for compiled code, and keeps kernels' arguments and masks.

        A brief run skips a long backward that can show nothing which the backward at another size would not.
        """
        self.announce(case.size)
        start = time.perf_counter()

        def record(model: nn.Module, inputs: Inputs, weights: Weights) -> Run:
            run = Run(case, self.training, real=True, sizes=SizeSet([case.size]), thorough=thorough)
            recorder = Recorder(run, model, self.origin)
            recorder.keep_samples = recorder.watch_extensions = thorough
            recorder.is_bad, recorder.weights = is_bad, weights
            run.needs_data = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
            settings.seed(case.seed)
            in_backward, draws = False, sandbox.python_draws()
            try:
                with case.force() if case.force else contextlib.nullcontext():
                    output = recorder.forward(model, inputs)
                    in_backward, run.drew_in_python = True, draws != sandbox.python_draws()
                    run.skipped_backward = brief and run.bytes > 2**26 and all(map(_has_tame_backward, run.calls))
                    if not run.skipped_backward:
                        with recorder.profiling():
                            sandbox.backward(output)
            except Exception as error:
                run.failure = recorder.failure(error, in_backward)
                machine.raise_if_machines(error, run.failure.site.module, run.failure.location)
            else:
                run.non_finite = finite.non_finite(model, output, self.model)
                if any(run.non_finite.values()):
                    run.stored_nans = recorder.abstract(finite.stored_nans(model))
                run.digest = [_digest(t) for t in tree.tensors(output) if t.layout == torch.strided and not t.is_nested]
            return run

        run = self.execute(case.size, lambda: self.inputs(case), record, is_original=case.force is None)
        run.seconds = time.perf_counter() - start
        return run

    def blame(self, run: Run, name: str) -> Failure:
        """Find the call that first made the value `name` non-finite."""
        message = f"{name} is {'NaN' if run.non_finite[name] else 'infinite'}, and nothing is raised"
        watched = self.run(run.case, is_bad=torch.isnan if run.non_finite[name] else torch.isinf)
        suspects = [call for call in watched.calls if call.non_finite]
        output = next((v for path, v in watched.outputs() if tree.spell("output", path) == name), None)
        if output is not None and output.source is not None:  # some NaNs are made and then masked
            reaching = {output.source, *output.source.ancestors()}
            suspects = [call for call in suspects if call in reaching]
        culprit = run.by_key.get(suspects[0].key) if suspects else None
        if culprit is None:
            module = name.split(" ")[-1].rpartition(".")[0] if not name.startswith("output") else ""
            last = next((c for c in reversed(run.calls) if c.site.module == module), None)
            location = last.location if last and module else self.location()
            return Failure("non-finite", message, run, run.sizes, Site(module), location)
        return Failure("non-finite", message, run, run.sizes, culprit.site, culprit.location, culprit, culprit.inputs)


def _has_tame_backward(call: Call) -> bool:
    return call.name in _TAME and not call.is_kernel and all(v.dtype != torch.float16 for v in call.outputs)


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // 4096 + 1].cpu().clone()
