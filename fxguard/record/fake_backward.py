"""Run a whole step on fake tensors, where it is too large to run for real."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from ..contract.records import Case, Kind, Symptom
from ..core import private
from ..core.tree import Inputs
from ..errors import describe
from ..repair import Site
from .program import Program
from .recorder import NeedsData, needing_fakes
from .step import Watcher, take_step
from .symbolic import fake_inputs


@contextlib.contextmanager
def trainable_fakes(program: Program, size: int) -> Iterator[tuple[nn.Module, Inputs]]:
    """Yield the model and its inputs as fake tensors that track gradients."""
    fakes = private.Fakes()

    def substitute(tensor: torch.Tensor) -> torch.Tensor:
        return fakes.like(tensor, program.placement.of_weight(tensor)).requires_grad_(tensor.requires_grad)

    with program.faked(substitute, fake_inputs(program, fakes, size)) as (model, inputs), fakes.active():
        yield model, inputs


def error_in_backward(program: Program, size: int) -> Symptom | None:
    """Return the error that backward raises on fake tensors, on a path whose forward works. It may raise NeedsData."""
    program.announce(size)
    program.clock.require()
    watcher = _Blaming(program)
    with needing_fakes(), trainable_fakes(program, size) as (model, inputs):
        take_step(model, inputs, Case(size), watcher)
    return watcher.symptom


class _Blaming(Watcher):
    def __init__(self, program: Program) -> None:
        self.location = program.location()
        self.symptom: Symptom | None = None

    def failed(self, error: BaseException, in_backward: bool) -> None:
        if not in_backward or private.is_fake_limitation(error):
            raise NeedsData(f"it cannot run on fake tensors ({describe(error)})")
        message = f"{describe(error)} (in backward)"
        self.symptom = Symptom(Kind.RAISES, message, Site(""), self.location, None, (), type(error), in_backward)
