"""Make a job's first runs, and keep what they settle: its example, its placement, and notes for the report."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from ..core.clock import Clock
from ..core.tree import input_name, leaves
from ..core.wording import listed
from ..emit import plan
from ..errors import UsageError
from ..inputs import placement
from ..inputs.example import Example
from ..inputs.forms import InputForm
from ..inputs.loader.data import Data
from ..inputs.placement import Placement
from ..isolate import machine, sandbox
from ..record import placing
from ..record.program import Program
from ..repair import Repair, Site
from ..steps.stepper import Stepper
from . import first_runs, sifting

_MOST_NAMES = 8  # in one note


class Settled:
    """What the first runs make of a program. An error in one keeps what the earlier ones have settled."""

    def __init__(self, program: Program, device: torch.device | None, wrapper_moves: bool) -> None:
        """`device` is the one that was asked for. `wrapper_moves` says that a parallel wrapper moves the inputs."""
        self.device, self.wrapper_moves = device, wrapper_moves
        self.program = program
        self.notes: list[str] = []
        self.errors: list[str] = []
        self.installed: frozenset[tuple[Site, type[Repair]]] = frozenset()

    def places(self, example: Example) -> list[Placement]:
        found = placement.candidates(self.program.module(""), example, self.device, self.wrapper_moves)
        return placement.preferring(found, self.program.usual_move)

    def run(self, input_forms: list[InputForm], modes: tuple[bool, ...], other_sizes: Sequence[int]) -> None:
        """Settle the example and its placement by running them. `other_sizes` are tried where its own tells nothing."""
        first = self.places(self.program.example)[0]
        self.program = replace(self.program, placement=first)
        with self._running():
            machine.ask(first.gpu)  # an earlier error in this process must not be blamed on the model
            self._settle(input_forms, modes, other_sizes)
        if self.program.placement.moves_weights and not first.moves_weights:
            device = self.program.device
            self.notes.append(f"Checked on {device}, since the example does not run with the model on the CPU.")
        if self.device != placement.CPU and (left := " and ".join(sorted(first.vacated))):
            self.notes.append(
                f"Moved from {left} to the CPU for this check, since fxguard runs models only there and on CUDA. The "
                f"kernels and limits of {left} were not checked."
            )

    def sifted(self, data: Data, clock: Clock) -> Data | None:
        """Return other data to settle the job with, if some of the example's samples fail by themselves."""
        with self._running():
            return sifting.with_working_samples_first(replace(self.program, clock=clock), data)
        return None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with refusing_a_lost_device():
            try:
                with machine.own_code():
                    yield
            except machine.OutOfMemory:  # the sweep will run out too, and say so
                pass
            except machine.OwnError as error:
                self.errors.append(machine.reason(error, "preparing the model"))

    def _settle(self, input_forms: list[InputForm], modes: tuple[bool, ...], other_sizes: Sequence[int]) -> None:
        self.notes += _isolate(self.program)
        self.installed = frozenset((site, type(repair)) for site, repair in plan.installed(self.program.module("")))
        examples, note, _ = first_runs.first_that_runs(self.program, input_forms, self.places)
        self.notes += filter(None, [note])
        choices = self.places(examples[0])
        self.program = replace(self.program, example=examples[0], placement=choices[0])
        small_sizes = [size for size in other_sizes if size < self.program.policy.shown_at]
        self.program = placing.placed(self.program, choices, modes, small_sizes)
        if self.program.is_lazy:  # the caller's stays lazy
            self.program = replace(self.program, model=self.program.try_forward()[0])
        self.program = replace(self.program, example=first_runs.choose_example(self.program, examples))
        if isinstance(self.program.model, Stepper):
            first_runs.learn_how_it_trains(self.program, self.program.model, modes, other_sizes)


@contextlib.contextmanager
def refusing_a_lost_device() -> Iterator[None]:
    """Turn a lost device or a lack of memory into a UsageError. With no example that runs, there is no report."""
    try:
        yield
    except machine.DeviceLost as lost:
        raise UsageError(f"the example cannot run: {lost}. {machine.RESTART}") from None
    except machine.OutOfMemory as error:
        raise UsageError(f"making a small batch of the example runs out of memory: {error}") from None


def _isolate(program: Program) -> list[str]:
    """Keep the weights that no guard can watch from being lent. Returns a note on the state that runs cannot copy."""
    objects = {input_name(path): leaf for path, leaf in leaves(program.example.inputs)}
    shared, exposed, has_loader_iterator = sandbox.reach({"": program.model, **objects})
    if has_loader_iterator and isinstance(program.model, Stepper):
        raise UsageError(
            "the step reaches the iterator of another loader, whose batches a check would use up: put one of its "
            "batches in the example, or in a variable that the step reads"
        )
    program.written.update(exposed)
    if not shared:
        return []
    return [f"Not isolated, so a run that uses one may have changed it: {listed(shared, _MOST_NAMES)}."]
