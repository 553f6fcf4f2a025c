"""The runs that settle a job: how the model takes its example, and whether the step gives a loss."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ..contract.listener import Listener
from ..contract.records import Case, Trace, values_in
from ..core import contents
from ..core.tree import Inputs, children
from ..errors import UsageError, UsageTypeError
from ..inputs.example import Example
from ..inputs.forms import InputForm
from ..inputs.placement import Placement
from ..record.program import Program
from ..record.real import run_real, run_with_listener
from ..record.step import ForwardOnly, take_step
from ..steps.from_options import LossStep
from ..steps.stepper import LOSS, Stepped, Stepper

_OTHER_SIZES = (2, 4)  # people bring the batch that crashed


def that_fit_the_signature(model: nn.Module, forms: list[InputForm]) -> list[InputForm]:
    """Return the input forms that the forward's signature takes, or all if it takes none: a hook may rearrange them."""

    def fits(form: InputForm) -> bool:
        args, kwargs = form.examples[0].inputs
        try:
            inspect.signature(model.forward).bind(*args, **kwargs)
        except (TypeError, ValueError):
            return False
        return True

    return list(filter(fits, forms)) or forms


def first_that_runs(
    program: Program, forms: list[InputForm], places: Callable[[Example], list[Placement]]
) -> InputForm:
    if len(forms) == 1 or program.is_meta:
        return forms[0]
    for form in forms:
        example = form.examples[0]
        for size in dict.fromkeys((example.size, *_OTHER_SIZES)):
            with contextlib.suppress(UsageError):  # the loader makes no batch of this size
                programs = (replace(program, example=example, placement=place) for place in places(example))
                if any(not candidate.try_forward(Case(size))[1] for candidate in programs):
                    return form
    return forms[0]


def choose_example(program: Program, examples: list[Example]) -> Example:
    if len(examples) == 1 or program.is_meta:
        return examples[0]

    def run(example: Example, size: int) -> Trace:
        return run_real(replace(program, example=example), Case(size))

    def run_forward(example: Example, size: int) -> Trace:
        return run_with_listener(replace(program, example=example), Case(size), Listener(), clock=None)

    if examples[0].function:
        return next((example for example in examples if not run(example, example.size).error), examples[0])
    # A list of tensors holds samples, unless the model takes a longer first axis and ignores the list's length.
    as_samples, as_batches = examples
    longer = run_forward(as_samples, as_samples.size + 1)
    lengths = [v.shape[0] for _, v in values_in(longer.output) if v.rank] + [len(children(longer.output) or ())]
    if not longer.error and (longer.size in lengths or not any(v.rank for _, v in values_in(longer.output))):
        return as_samples
    return as_samples if run_forward(as_batches, as_batches.size + 1).error else as_batches


def learn_how_it_trains(program: Program, stepper: Stepper, modes: tuple[bool, ...], sizes: Sequence[int]) -> None:
    """Note on the stepper whether its step runs its own backward. If not, raise UsageTypeError unless it gives a loss.

    A step that only evaluates may return nothing. One that does nothing with a small batch is tried at the `sizes` too.
    """
    step = stepper.step
    if not step.must_give_a_loss or program.is_meta or not (True in modes or isinstance(step, LossStep)):
        return

    def look(case: Case, model: nn.Module, inputs: Inputs, _: Any) -> tuple[bool, str]:
        """Return whether the step ran a backward, and what it returned if that is no loss."""
        stepped = take_step(model, inputs, case, ForwardOnly()).output
        if not isinstance(stepped, Stepped):
            return False, ""
        if stepped.ran_backward or contents.results(stepped[LOSS]):
            return stepped.ran_backward, ""
        return False, "None" if stepped[LOSS] is None else f"a {type(stepped[LOSS]).__name__}"

    usual = max(program.example.size, 2)
    for case in map(Case, (usual, *sorted(size for size in sizes if size > usual))):
        stepper.runs_own_backward, kind = program.execute(case, functools.partial(look, case))
        if kind != "None":
            break
    if kind:
        raise UsageTypeError(
            f"{step.name} returns {kind}, and no tensor to run backward from: pass a function that returns the loss "
            "tensor itself, without .item()"
        )
