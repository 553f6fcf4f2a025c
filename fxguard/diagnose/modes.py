"""Decide what it means that a job's second mode raises at every size, though its first mode runs.

The model may be broken in that mode. But the example may also be meant for the other mode alone: a detector takes
targets only in training, and a classifier may take ten crops of each image in eval. So such a mode is undecided, unless
no other input could help. And a step that runs its own backward may not be meant for eval mode at all.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence

from ..contract.cover import Cover
from ..contract.records import Symptom, Trace
from ..sweep.result import Sweep
from .job import Job

_ASKING_FOR_THE_MODE = frozenset({"training", "is_grad_enabled"})


def is_for_training_alone(job: Job, first_mode: Sweep, eval_runs: Sequence[Cover]) -> bool:
    """Whether the step runs its own backward, and these runs show that it has no code for eval mode."""
    training = next((cover.trace for cover in first_mode.covers if cover.trace.ran_own_backward), None)
    if job.stepper is None or training is None or not first_mode.training:
        return False
    errors = [cover.symptom for cover in eval_runs if cover.symptom and cover.raised]
    if any(error.call is not None and error.call.name == "backward" for error in errors):
        return True
    raises_everywhere = len(errors) == len(eval_runs)
    return raises_everywhere and not _asks_for_the_mode(job) and _is_on_the_way_to_backward(errors[0], training)


def _asks_for_the_mode(job: Job) -> bool:
    """Whether the step's own function reads `model.training` or the like, and so is meant for both modes."""
    function = inspect.unwrap(job.stepper.step.code(job.model, False)) if job.stepper else None
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return not _ASKING_FOR_THE_MODE.isdisjoint(names)


def _is_on_the_way_to_backward(error: Symptom, training: Trace) -> bool:
    """Whether an error is in the step's code for training, as where it takes a detector's boxes for its losses."""
    is_for_eval_alone = error.call is not None and error.call.site not in {call.site for call in training.calls}
    return error.site.is_outside and not is_for_eval_alone


def fails_for_any_input(job: Job, error: Symptom) -> bool:
    """Whether an error is a slip that no other example could avoid, which is so for a name that does not exist."""
    return error.error_type is NameError and not _leaves_out_an_argument(job)


def _leaves_out_an_argument(job: Job) -> bool:
    """Whether the forward has a parameter that the job may not be passing, and that the other mode may need."""
    try:
        signature = inspect.signature(job.model.forward)
        args, kwargs = job.example.inputs
        passed = {} if job.stepper else signature.bind(*args, **kwargs).arguments
    except (TypeError, ValueError):
        return True
    parameters = signature.parameters.values()
    optional = [p for p in parameters if p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
    return any(parameter.name not in passed for parameter in optional)


def doubt_about_mode(job: Job, training: bool, error: Symptom) -> str:
    """Return why a rejected mode leaves every size undecided, and what to pass."""
    mode, option, other = ("training", "train", "eval") if training else ("eval", "eval", "train")
    who = "the model" if job.stepper is None else job.stepper.step.describe(training)
    what = "other inputs" if job.stepper is None else "other inputs or another step"
    return (
        f"in {mode} mode {who} raises {error.message} (at {error.location}) at each size tried. If that mode takes "
        f'{what}, pass mode="{other}" here, and check mode="{option}" with those'
    )
