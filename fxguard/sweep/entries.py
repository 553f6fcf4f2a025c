"""What a strategy can yield. The driver adds each entry to the ledger before the strategy goes on.

The commonest is a `Cover`: a run, with the points that it decides. It may decide none, and be there only for the rules
to read or for its `fails_at`. A strategy that does not apply yields `Declined` with the reason.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ..contract.cover import Cover, Failure
from ..contract.points import Points
from ..contract.records import Symptom, Trace
from ..core.shortcuts import Declined
from ..grid import spell


@dataclass(frozen=True)
class Unknown:
    """These points are undecided, whatever else is entered for them. The reason goes into the report."""

    points: Points
    reason: str


@dataclass(frozen=True)
class Inferred:
    """The verdict on these points rests on a pattern, at least in part."""

    points: Points
    despite_runs: bool = False  # even where one step was really run, since that does not show what is inferred


@dataclass(frozen=True)
class Hidden:
    """A failure on the path of a run that the run itself did not show. It counts only if that run has a cover."""

    trace: Trace
    symptom: Symptom
    points: Points
    inferred: bool
    despite_runs: bool = False  # even where a real run worked, since a wrong value does not show in one


@dataclass(frozen=True)
class LaterFailure:
    """A failure that shows only after other steps. It has no points if the job may well have ended by then."""

    failure: Failure


@dataclass(frozen=True)
class Excuse:
    """A run's failure does not count at these points, since our own batch caused it and the job's would not."""

    trace: Trace
    points: Points
    reason: str


@dataclass(frozen=True)
class NeedsRealRuns:
    """Runs on fake tensors cannot be trusted for this model, so later strategies must not use them."""

    reason: str


@dataclass(frozen=True)
class Part:
    """A piece of a strategy's work. If it does not finish, only `points` are undecided, and the strategy goes on."""

    name: str  # reads well after "time ran out for"
    points: Points
    entries: Iterable[Entry]  # a generator, so that the work is done while the driver reads it


#: What the ledger takes.
Fact = Cover | Unknown | Inferred | Hidden | LaterFailure | Excuse | NeedsRealRuns
Entry = Fact | Part | Declined


def in_words(entry: Fact) -> str:
    """Return an entry as the log `fxguard.decisions` gives it."""
    if isinstance(entry, Cover):
        outcome = f"fails ({entry.symptom.message})" if entry.symptom else "works"
        run = f"{'real' if entry.real else 'fake'} run at {spell(entry.size, entry.case.lengths)}"
        data = "" if entry.case.is_plain else " on other data"
        return f"the {run}{data} {outcome}, and speaks for {entry.failing or entry.points} as {entry.basis.name}"
    if isinstance(entry, LaterFailure):
        return f"a later step fails at {entry.failure.points}"
    if isinstance(entry, NeedsRealRuns):
        return f"only real runs can tell, since {entry.reason}"
    reason = f", since {entry.reason}" if isinstance(entry, (Unknown, Excuse)) else ""
    return f"{type(entry).__name__} at {entry.points}{reason}"
