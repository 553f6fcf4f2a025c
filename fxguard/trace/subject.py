"""The model under study, with everything needed to run it once."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from .. import tree
from ..emit.patch import Plan, install, original_class
from ..inputs import Example
from ..repair import Site
from ..report.location import Location
from ..sizes import SizeSet
from . import sandbox
from .record import Call, Case, Failure, Run
from .recorder import Recorder
from .stack import definition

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
    device: torch.device
    origin: Location | None = None  # the line to blame where the model has no code of the user's
    plan: Plan = ()

    @cached_property
    def is_meta(self) -> bool:
        return any(t.is_meta for t in (*self.model.parameters(), *self.model.buffers()))

    def with_repairs(self, plan: Plan) -> Subject:
        return replace(self, plan=(*self.plan, *plan))

    def location(self, module: str = "") -> Location:
        """Where a module's forward is defined."""
        return definition(original_class(self.model.get_submodule(module)).forward, self.origin)

    @contextlib.contextmanager
    def copy(self, substitute: Any = None) -> Iterator[nn.Module]:
        """The model with the plan's repairs, in the mode under study, safe to run."""
        with sandbox.sandbox(self.model, substitute or sandbox.on_device(self.device)) as model:
            install(model, self.plan)
            sandbox.set_mode(model, self.training)
            yield model

    def announce(self, size: int) -> None:
        mode = "training" if self.training else "eval"
        progress.debug("batch %d, %s", size, mode, extra={"size": size})

    def run(self, case: Case, *, thorough: bool = False, brief: bool = False, is_bad: Any = None) -> Run:
        """Run for real. A thorough run also looks for compiled code, and keeps kernels' arguments and masks.

        A brief run skips a long backward that can show nothing which the backward at another size would not.
        """
        self.announce(case.size)
        start = time.perf_counter()
        run = Run(case, self.training, real=True, sizes=SizeSet([case.size]), thorough=thorough)
        inputs = sandbox.inputs_on(self.device, self.example.at(case.size, case.rows))
        with self.copy() as model, torch.set_grad_enabled(self.training):
            recorder = Recorder(run, model, self.origin)
            recorder.keep_samples = recorder.watch_extensions = thorough
            recorder.is_bad = is_bad
            run.needs_data = any(isinstance(m, torch.jit.ScriptModule) for m in model.modules())
            sandbox.seed(self.device, case.seed)
            in_backward, draws = False, sandbox.python_draws()
            try:
                with case.force() if case.force else contextlib.nullcontext():
                    output = recorder.forward(model, inputs)
                    in_backward, run.drew_in_python = True, draws != sandbox.python_draws()
                    run.skipped_backward = brief and run.bytes > 2**26 and all(map(_has_tame_backward, run.calls))
                    if not run.skipped_backward:
                        with recorder.profiling():
                            sandbox.backward(output)
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
            except (torch.OutOfMemoryError, MemoryError):
                raise
            except Exception as error:
                run.failure = recorder.failure(error, in_backward)
            else:
                run.non_finite = self._non_finite(model, output)
                run.digest = [_digest(t) for t in tree.tensors(output) if t.layout == torch.strided and not t.is_nested]
        run.seconds = time.perf_counter() - start
        return run

    def _non_finite(self, model: nn.Module, output: Any) -> dict[str, bool]:
        named = [(tree.spell("output", path), leaf) for path, leaf in tree.leaves(output)]
        named = [(n, torch.tensor(v) if isinstance(v, float) else v) for n, v in named]
        named += [(f"buffer {name}", buffer) for name, buffer in model.named_buffers()]
        named += [(f"the gradient of {name}", p.grad) for name, p in model.named_parameters()]
        found = {name: bool(t.isnan().any()) for name, t in named if not _is_finite(t)}
        before = dict(self.model.named_buffers()) if found else {}
        return {name: nan for name, nan in found.items() if _is_finite(before.get(name.removeprefix("buffer ")))}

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


def _is_finite(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value) or value.is_nested:
        return True
    if not value.is_floating_point() or value.layout != torch.strided or value.dtype.itemsize < 2:
        return True
    return bool(value.detach().sum().isfinite() or value.isfinite().all())  # the sum needs no memory


def _digest(tensor: torch.Tensor) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // 4096 + 1].cpu().clone()
