"""The shortcuts, which save time and must never change a verdict.

`Policy.shortcuts` turns each off. `tests/engine/test_shortcuts.py` holds reports to be the same either way.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Shortcut(enum.Enum):
    PROOF_BY_ROWS = "reading a proof off the example's run, with no symbolic run"
    SHAPE_RULES = "working out a common layer's shape without torch's fake kernel"
    REUSED_RESULTS = "giving a call on fake tensors the result of an equal call"
    SKIPPED_BACKWARD = "leaving a large example's backward to the run of one row"
    OUTLINE = "comparing large models by their calls, without making them"
    SCREENED_SAMPLES = "measuring only the extreme rows of each block of a table"


@dataclass(frozen=True)
class Declined:
    """What a shortcut or a strategy gives where it does not apply. The reason goes to the log `fxguard.decisions`."""

    reason: str


TURNED_OFF = Declined("the policy turns it off")
