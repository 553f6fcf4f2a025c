"""Run a model on real tensors, and record it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..contract.listener import Listener
from ..contract.records import Call, CallKey, Case, Kind, Role, Symptom, Trace
from ..core import contents, ops, private, tree
from ..core.clock import Clock
from ..core.shortcuts import Shortcut
from ..core.tree import Inputs
from ..isolate import draws, guesses, machine, sandbox, settings
from ..isolate.weights import Weights, is_plain
from ..repair import Site
from ..steps.stepper import without_figures
from . import finite, step
from .program import Program, own_copy
from .recorder import Recorder
from .state import State

#: The real arguments of a run's kernel calls.
Samples = dict[CallKey, Inputs]


def run_real(
    program: Program,
    case: Case,
    *,
    samples: Samples | None = None,
    brief: bool = False,
    is_bad: Callable[[torch.Tensor], torch.Tensor] | None = None,
    noise: float = 0.0,
    clock: Clock | None = None,
) -> Trace:
    """Take one recorded step on a real copy of the model, and return its trace.

    With `samples`, which it fills, the run is thorough: it also looks for compiled code, and keeps its masks. A brief
    run skips a long backward that can show nothing which the backward at another size would not. `is_bad` marks the
    calls that make such values. Each layer adds `noise`, relative to its result, so that no two rows are equal. With a
    `clock` it may raise OutOfTime.
    """
    if case.force and program.training:  # a checkpoint's recomputation must be forced too
        private.WATCHING_BACKWARD.require()
    program.announce(case.size, case.lengths)
    earlier = program.earlier_inputs(case)

    def record(model: nn.Module, inputs: Inputs, weights: Weights) -> Trace:
        if error := step.lead_up(model, map(own_copy, earlier), case):
            symptom = Symptom(Kind.RAISES, f"{error} (in an earlier step)", Site(""), program.location())
            return Trace(case, program.training, real=True, error=symptom)
        recorder = (_Untying if noise else _RealRecorder)(program, model, case)
        recorder.brief, recorder.clock, recorder.noise = brief, clock, noise
        recorder.samples, recorder.watch_extensions = samples, samples is not None
        recorder.is_bad, recorder.weights = is_bad, weights
        has_script = any(private.is_scripted(m) for m in model.modules())
        recorder.needs_data = has_script or not private.WATCHING_FUNCTIONS.works
        changes = State(model).watch(recorder) if samples is not None else None
        output, error = step.take_step(model, inputs, case, recorder)
        if error:
            return recorder.trace()
        leaves = changes(State(model)) if changes else ()
        non_finite = finite.non_finite(model, output, program.model, weights.is_lent)
        for product in (product for product, is_nan in non_finite.items() if is_nan):
            guesses.require_none(f"{product} is NaN")
        stored_nans = recorder.abstract(finite.stored_nans(model)) if any(non_finite.values()) else ()
        dense = [t for t in without_figures(output).values() if t.layout == torch.strided and not t.is_nested]
        digest = [_digest(t, program.policy.digest_values) for t in dense]
        return recorder.trace(non_finite=non_finite, stored_nans=stored_nans, digest=digest, changed_state=leaves)

    return program.execute(case, record)


def run_with_listener(program: Program, case: Case, listener: Listener, clock: Clock | None) -> Trace:
    """Record a forward alone. Its values are the listener's business, so it is not searched for NaN."""
    program.announce(case.size, case.lengths)

    def record(model: nn.Module, inputs: Inputs, weights: Weights) -> Trace:
        recorder = _Listening(program, model, case)
        recorder.listener, recorder.weights, recorder.clock = listener, weights, clock
        step.take_step(model, inputs, case, recorder)
        return recorder.trace()

    return program.execute(case, record)


class _Listening(Recorder):
    listener: Listener

    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.listener.before(call, _in_recorded_order((args, kwargs)))
        result = run(*args, **kwargs)
        self.listener.after(call, _in_recorded_order(result))
        return result

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        with machine.own_code():
            self.listener.returned(contents.results(output))


def _in_recorded_order(node: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    tree.substitute(node, torch.Tensor, note)
    return found


class _RealRecorder(Recorder):
    brief = False
    noise = 0.0

    def __init__(self, program: Program, model: nn.Module, case: Case) -> None:
        super().__init__(program, model, case)
        own = sandbox.own_generators()
        settings.seed(case.seed)
        if case.seed:
            draws.reseed(own, case.seed)
        self.draws = draws.DrawWatch(own)
        self.state = _state_by_storage(model)

    @contextlib.contextmanager
    def around_forward(self, inputs: Inputs) -> Iterator[None]:
        with private.watching_script_functions(self._lose_sight), super().around_forward(inputs):
            yield

    def _lose_sight(self) -> None:
        """Note that code which is not recorded has been given tensors, and may have looked at their sizes."""
        self.read_a_size = True

    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, and note whether it writes to the model's state."""
        target: Any = kwargs.get("out", args[0] if args else None)
        state = self._state_under(target) if isinstance(target, torch.Tensor) else ""
        if not state:
            return run(*args, **kwargs)
        version = private.version(target)
        result = run(*args, **kwargs)
        if private.version(target) != version:
            call.overwrites = state
        return result

    def _state_under(self, tensor: torch.Tensor) -> str:
        """Return the name of the model's tensor that shares this one's memory, if one does."""
        with private.unwatched(tensor):
            if not is_plain(tensor) or tensor.is_inference() or not private.has_storage(tensor):
                return ""
        name, _ = self.state.get(private.storage_id(tensor), ("", None))
        return name

    def after_forward(self, output: Any) -> None:
        super().after_forward(output)
        with machine.own_code():
            self.streams = self.draws.used()
            may_skip = Shortcut.SKIPPED_BACKWARD in self.policy.shortcuts
            is_long = self.bytes > self.policy.skipped_backward_bytes
            self.skipped_backward = self.brief and may_skip and is_long and all(map(_has_safe_backward, self.calls))
        if self.skipped_backward:
            return
        with self.profiling():
            step.backward(output)


class _Untying(_RealRecorder):
    def invoke(self, call: Call, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = super().invoke(call, run, args, kwargs)
        roles = {value.role for value in call.inputs}
        is_layer = Role.PARAMETER in roles and len(roles) > 1 and not call.is_kernel
        if not is_layer or not isinstance(result, torch.Tensor) or not finite.can_be_non_finite(result):
            return result
        if result is args[0]:
            return result
        # Each call draws the same, so a row that goes through a layer twice is still equal to itself.
        draws = torch.randn(result.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return result * (1 + self.noise * draws).to(result)


def _has_safe_backward(call: Call) -> bool:
    """Whether the call's backward works wherever its forward does. In fp16 any gradient may overflow."""
    is_half = any(value.dtype == torch.float16 for value in call.outputs)
    return call.name in ops.WITH_SAFE_BACKWARD and not call.is_kernel and not is_half


def _state_by_storage(model: nn.Module) -> dict[int, tuple[str, torch.Tensor]]:
    """Return each tensor of the model with its name. Holding it keeps its address from going to another."""
    named: list[tuple[str, Any]] = [(f"parameter {name}", value) for name, value in model.named_parameters()]
    named += [(f"buffer {name}", value) for name, value in model.named_buffers()]
    for path, module in model.named_modules():
        for name, value in private.own_attributes(module):
            if isinstance(value, torch.Tensor):
                named.append(("attribute " + f"{path}.{name}".lstrip("."), value))
    return {private.storage_id(tensor): (name, tensor) for name, tensor in reversed(named) if is_plain(tensor)}


def _digest(tensor: torch.Tensor, most: int) -> torch.Tensor:
    flat = tensor.detach().flatten()
    return flat[:: len(flat) // most + 1].cpu().clone()
