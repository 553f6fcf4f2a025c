"""Decide what it means that a job's second mode raises at every size, though its first mode runs.

The model may be broken in that mode. But the example may also be meant for the other mode alone: a detector takes
targets only in training, and a decoder needs a start token only in eval. So such a mode is undecided, unless no other
input could help.
"""

from __future__ import annotations

import enum
import inspect

from ..contract.cover import Cover
from ..contract.records import Role, Symptom, Trace
from ..steps.stepper import is_outside
from .job import Job


class Meaning(enum.Enum):
    NOT_A_MODE_OF_THE_JOB = enum.auto()
    FAILS = enum.auto()
    UNDECIDED = enum.auto()


def meaning_of_rejection(job: Job, rejected: Cover, first_mode: Trace) -> Meaning:
    """Return what it means for the job that its second mode cannot run.

    `rejected` is the example's run in the second mode, and `first_mode` is its run in the first.
    """
    error = rejected.symptom
    assert error is not None
    if first_mode.training and first_mode.ran_own_backward and _is_the_steps_training_code(error, first_mode):
        return Meaning.NOT_A_MODE_OF_THE_JOB
    return Meaning.FAILS if _fails_for_any_input(job, error) else Meaning.UNDECIDED


def _is_the_steps_training_code(error: Symptom, training: Trace) -> bool:
    """Whether eval mode failed in the step's backward, or on a line of the step that training runs too."""
    if error.call is not None and error.call.name == "backward":
        return True
    is_for_eval_alone = error.call is not None and error.call.site not in {call.site for call in training.calls}
    return is_outside(error.site) and not is_for_eval_alone


def _fails_for_any_input(job: Job, error: Symptom) -> bool:
    """Whether the error is a slip in the model's code: an unknown name, or an axis that its own result lacks."""
    if is_outside(error.site) or _leaves_out_an_argument(job):
        return False
    if error.error_type is NameError:
        return True
    has_own_operands = bool(error.call) and all(value.role is Role.RESULT for value in error.operands)
    return error.error_type is IndexError and has_own_operands and "Dimension out of range" in error.message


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
