"""What the engine is asked to check: some models, the step that uses them, and the batches that it is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..core.models import Models
from ..steps.stepper import Step


class Length(NamedTuple):
    """How long a loop runs. None is no limit."""

    batches: int | None = None  # of each epoch
    steps: int | None = None  # in all


@dataclass(frozen=True)
class Loop:
    """One loop of a job, such as its training or its validation. A field that is None is left to the options."""

    models: Models
    batches: Any  # a DataLoader, or an example in any form that `check` takes
    step: Step | None = None
    training: bool | None = None
    replicas: int | None = None
    length: Length = field(default_factory=Length)
    name: str = "the model"  # reads well after "fxguard did not check"
    others: Callable[[], Iterable[Loop]] = tuple  # gives the job's other loops, for advice on the batch size
