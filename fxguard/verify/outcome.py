"""Run one case for a comparison, and keep its outputs, gradients and buffers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ..contract.records import Case
from ..core import contents, private, tree
from ..core.tree import Inputs
from ..emit.emit import Graphs, emit
from ..emit.patch import install
from ..errors import describe
from ..isolate import sandbox
from ..isolate.copier import Copier
from ..record.program import Program, own_copy, with_own_objects
from ..record.step import Watcher, lead_up, take_step
from ..repair import Plan
from ..steps import quiet_trainer
from ..steps.stepper import Stepped, Stepper, without_figures
from . import closeness
from .outline.known_calls import KnownCalls, NoOutline
from .outline.watcher import Alone, Outline

PARTS = ("outputs", "gradients", "buffers")


@dataclass(frozen=True)
class Check:
    program: Program  # without repairs
    case: Case
    original_is_wrong: bool  # even if it raises nothing and stays finite
    tf32: bool  # whether the model has ops that run in TF32
    graphs: Graphs | None
    rounding: float = 0.0  # of the 16-bit type that the model computes in, if any
    rehearsal: bool = False
    twin: Check | None = None  # of another version of the model, whose inputs this one is to get
    known_calls: KnownCalls | None = None  # with these, the model runs in outline

    def rounding_of(self, outcome: Outcome, with_tf32: bool) -> float:
        """Return the coarsest rounding that went into an outcome."""
        floats = [tensor for tensor in tree.tensors(outcome.parts) if tensor.is_floating_point()]
        return max([self.rounding, *(closeness.rounding(tensor, with_tf32 and self.tf32) for tensor in floats)])

    def least_tolerance(self, rounding: float, is_same_route: bool) -> float:
        """Return the least error that is tolerated in this check.

        The CPU's kernels give the same bits for the same calls. A GPU's add in an order that changes.
        """
        is_repeatable = is_same_route and self.program.device.type == "cpu"
        return 0.0 if is_repeatable else closeness.least_tolerance(rounding)

    @functools.cached_property
    def inputs(self) -> Inputs:
        """Made once, since an example function may draw from a generator of its own."""
        return self.twin.inputs if self.twin else self.program.inputs(self.case)

    @functools.cached_property
    def earlier_inputs(self) -> list[Inputs]:
        return self.twin.earlier_inputs if self.twin else self.program.earlier_inputs(self.case)


@dataclass(frozen=True)
class _Whole(tree.Leaf):
    """A long list that holds no tensor, and so need not be searched for any."""

    items: list[Any]


@dataclass
class Outcome:
    parts: dict[str, dict[Any, Any]] = field(default_factory=dict)
    error: str = ""

    @property
    def has_nan(self) -> bool:
        return any(t.isnan().any() for t in tree.tensors(self.parts))

    def errors(self, want: Outcome) -> dict[str, float]:
        return {part: closeness.error(self.parts[part], want.parts[part], part == "gradients") for part in PARTS}


def run(check: Check, plan: Plan, emitted: bool = False, contexts: Plan = ()) -> Outcome:
    """Run one side of a comparison, and return its outputs, gradients and buffers.

    With `emitted`, the model is built as `transform` delivers it. Each repair in `contexts` sets up the run.
    """
    program, case = check.program, check.case
    program.announce(case.size, case.lengths)
    if check.known_calls:
        return _run_in_outline(check, check.known_calls, plan, emitted, contexts)
    earlier = check.earlier_inputs

    def step(model: nn.Module, inputs: Inputs, weights: Any) -> Outcome:
        leaves: dict[str, torch.Tensor] = dict(model.named_parameters())
        if program.training and not any(p.requires_grad for p in leaves.values()):
            floats = [t for t in tree.tensors(inputs) if t.is_floating_point() and t.is_leaf]
            leaves = {f"input {i}": t.requires_grad_() for i, t in enumerate(floats)}
            inputs = tree.map_tensors(torch.clone, inputs)
        model = _repaired(model, plan, emitted, check.graphs)
        for optimizer in sandbox.own_optimizers():
            optimizer.register_step_pre_hook(_take_no_update)
        output, error = _take_steps(model, map(own_copy, earlier), inputs, case, contexts, Watcher())
        if error:
            return Outcome(error=error)
        parts = {
            "outputs": _outputs(output),
            "gradients": {name: p.grad for name, p in leaves.items() if p.grad is not None},
            "buffers": dict(model.named_buffers()),
        }
        return Outcome(tree.map_tensors(_comparable, parts))

    return program.execute(case, step, check.inputs, is_original=not plan)


def _take_no_update(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Set an optimizer's rates to zero as it steps.

    Adam turns the rounding of a gradient that should be zero into a whole update, so two right runs would drift apart.
    """
    for group in optimizer.param_groups:
        if group.get("lr") is not None:
            group["lr"] = 0 * group["lr"]


def _run_in_outline(check: Check, known: KnownCalls, plan: Plan, emitted: bool, contexts: Plan) -> Outcome:
    """Run one side of a comparison in outline. Raises NoOutline if that cannot vouch for it."""
    outline = Outline(known)
    if check.original_is_wrong:
        plan = [(site, Alone(repair, outline)) for site, repair in plan]
    *earlier, last = [tree.map_tensors(outline.blank_for, each) for each in (*check.earlier_inputs, check.inputs)]
    earlier = [with_own_objects(inputs, Copier(outline.blank_for)) for inputs in earlier]
    with check.program.faked(outline.blank_for, last) as (model, inputs):
        if any(map(private.has_backward_hooks, model.modules())):
            raise NoOutline
        model = _repaired(model, plan, emitted, check.graphs)
        output, error = _take_steps(model, earlier, inputs, check.case, contexts, outline)
        if error:
            raise NoOutline
        trained = [outline.number(weight) for weight in model.parameters() if weight.requires_grad]
        returned = tree.map_tensors(outline.number, _outputs(output))
        return Outcome({
            "outputs": {**returned, "calls": _Whole(outline.calls), **outline.values},
            "gradients": {"weights": sorted(trained), **outline.gradients} if check.program.training else {},
            "buffers": {name: outline.content(buffer) for name, buffer in model.named_buffers()},
        })  # fmt: skip


def _take_steps(
    model: nn.Module, earlier: Iterable[Inputs], inputs: Inputs, case: Case, contexts: Plan, watcher: Watcher
) -> tuple[Any, str]:
    """Return the output of the case's own step, or an error."""
    with contextlib.ExitStack() as stack:
        try:
            for _, repair in contexts:
                stack.enter_context(repair.during_parity())
        except Exception as raised:
            return None, describe(raised)
        if error := lead_up(model, earlier, case, watcher):
            return None, error
        return take_step(model, inputs, case, watcher)


def _outputs(output: Any) -> dict[Any, Any]:
    constants = {path: leaf for path, leaf in tree.leaves(output) if isinstance(leaf, (int, float, str))}
    if isinstance(output, Stepped):
        figures = {path for path, value in contents.numbers(output) if output.is_figure(path, value)}
        constants = {path: leaf for path, leaf in constants.items() if path not in figures}
    return {"type": type(output).__name__, **constants, **without_figures(output)}


def _repaired(model: nn.Module, plan: Plan, emitted: bool, graphs: Graphs | None) -> nn.Module:
    if emitted:
        return _emitted(model, plan, graphs)
    install(model, plan)
    return model


def _emitted(model: nn.Module, plan: Plan, graphs: Graphs | None) -> nn.Module:
    if not isinstance(model, Stepper):
        return emit(model, plan, graphs)
    patched = emit(model.model, [(site, repair) for site, repair in plan if not site.is_outside], graphs)
    install(model, plan)  # the step's own repairs; and it may reach the model by a name, as well as by its argument
    model.use_instead(patched)
    quiet_trainer.quieten(model)
    return model


def _comparable(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach()
    return torch.nested.to_padded_tensor(tensor, 0.0) if tensor.is_nested else tensor.to_dense()
