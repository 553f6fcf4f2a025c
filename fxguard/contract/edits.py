"""What a rule says should be written in place of the user's code."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from .records import Call
from .written import Written


class Target(enum.Enum):
    LAYER = "the call that builds the faulty layer"
    RESULTS = "what each `return` of the module's forward gives"


@dataclass(frozen=True)
class Edit:
    """`write` is given the target as it is written, and returns its new text."""

    LAYER = Target.LAYER
    RESULTS = Target.RESULTS

    target: Call | Target
    write: Callable[[Written], object]
    words: str = "write {}"  # the finding's suggestion, with the new text in place of the braces
    #: True if this is the one right behaviour, so that `fxguard fix` may write it. `write` then declines by raising
    #: LookupError with the reason.
    is_fix: bool = False

    @staticmethod
    def conflict(detail: str) -> LookupError:
        """Return what `write` raises for a line that runs in several places, which no one edit suits."""
        return LookupError(f"the instances of this line need different edits: {detail}")
