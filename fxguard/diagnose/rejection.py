"""What to tell someone whose example runs at no size."""

from __future__ import annotations

import contextlib

from torch import nn

from ..contract.records import Symptom
from ..core import private
from ..isolate import machine, world
from ..isolate.collectives import is_distributed
from ..steps import lightning
from ..steps.from_options import LossStep
from ..steps.stepper import TrainersStep
from .job import Job

_FEW_RANKS = 2  # some models need more than one


def rejection_message(job: Job, training: bool, error: Symptom) -> str:
    step = job.stepper.step if job.stepper else None
    if (step is None or isinstance(step, LossStep)) and _lacks_a_forward(job.model):
        return f"{job.name} has no forward: {_in_place_of_a_forward(job)}"
    is_before_the_loss = isinstance(step, LossStep) and not error.site.is_outside
    who = "the model" if step is None or is_before_the_loss else step.describe(training)
    what = "the loader's batch" if job.data else "the example"
    return (
        f"{who} rejects {what} at its own batch size, {job.example.size}, and at each other size tried, in "
        f"{'training' if training else 'eval'} mode: {error.message} (at {error.location}). "
        f"{_advice(job, training, error)}."
    ) + "".join(f" {note}" for note in job.notes)


def runs_on_fewer_ranks(job: Job, training: bool) -> bool:
    """Whether the example is sound, and fails only for the number of ranks that the job has."""
    for ranks in range(1, min(world.shown_size(), _FEW_RANKS + 1)):
        with world.smaller(ranks):
            if _runs(job, training):
                return True
    return False


def _lacks_a_forward(model: nn.Module) -> bool:
    is_called_as_usual = type(model).__call__ is nn.Module.__call__
    return is_called_as_usual and getattr(model.forward, "__func__", None) is nn.Module.forward


def _in_place_of_a_forward(job: Job) -> str:
    if lightning.modes_with_a_step(job.model, job.modes):
        return "pass a loader as the example, to run its training_step and validation_step"
    return "pass step=lambda model, batch: ..., which calls its methods, or check one of its children"


def _about_a_process_group(job: Job, training: bool) -> str:
    advice = "The model needs a process group, and none is running"
    with contextlib.suppress(private.Unavailable), world.of_size(_FEW_RANKS):
        if _runs(job, training):
            return f"{advice}. It runs as one of several ranks: pass batch=Epoch(dataset_size, batch_size, ranks=N)"
    return f"{advice}: check it after init_process_group, or check the whole job with fxguard dry-run"


def _advice(job: Job, training: bool, error: Symptom) -> str:
    if "init_process_group" in error.message and not is_distributed():
        return _about_a_process_group(job, training)
    is_trainers = job.stepper is not None and isinstance(job.stepper.step, TrainersStep)
    if not is_trainers and _runs(job, not training):
        other, option = ("eval", "eval") if training else ("training", "train")
        return f'It runs in {other} mode: pass mode="{option}" if it is meant for that alone'
    if left := " and ".join(sorted(job.placement.vacated)):
        advice = f"That may be only because it was moved from {left} to the CPU: see whether that line needs the device"
    elif is_trainers:
        advice = "The line may well be right, since fxguard calls that step without the rest of the trainer's loop"
    elif job.stepper is not None:
        advice = "Mend that line, or pass data that it accepts"
    elif job.data:
        advice = "Pass loss, or step=lambda model, batch: ..., to say how the model takes a batch"
    else:
        advice = "Pass an example that the model accepts"
        if len(job.example.inputs[0]) > 1:
            advice += "; if its last item is a target, pass loss too"
    if job.placement.moves_weights and job.placement.gpu:
        advice += f"; note that it was moved to {job.placement.device}, and stays where it is if device is left out"
    if job.example.left_out:
        advice += f"; note that the inputs have no common batch axis ({job.example.left_out}), and see batch_dim"
    return advice


def _runs(job: Job, training: bool) -> bool:
    program = job.program(training)
    try:
        return not program.is_meta and not program.try_forward()[1]
    except machine.OwnError:
        return False
