"""What a strategy is: one way to learn about points, such as a proof from shapes or a run of a loader's worst samples.

A strategy is a generator. It is given the `Runner` and what is `Known`, makes runs, and yields the entries of
`sweep/entries.py`. Each entry is in `known` by the time the `yield` returns. `sweep/sweep.py` lists the strategies in
the order in which they run.

It may assume:

- Every strategy before it has ended, though perhaps not finished.
- `runner.reference` is set, unless it is the first.
- A run that was made before costs nothing to ask for again.

It must:

- Yield `Declined` with the reason if it does not apply.
- Yield each run whose failure is to count. A run that is not yielded decides nothing, and no rule sees it.
- Yield `Unknown` for points at which it has reason to suspect a fault that it cannot show.
- Let OutOfTime, OutOfMemory and its own errors pass. The driver then leaves `at_stake` undecided, and goes on to the
  next strategy. It may catch OutOfMemory only for a run that it can do without, as `runner.try_run` does.
- Decide how much to run by the costs in `Policy`, and never by the clock, so that a busy machine gives the same report.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from ...contract.points import Points
from ..entries import Entry
from ..ledger import Known
from ..runner import Runner


class AtStake(enum.Enum):
    """The points that are undecided if a strategy does not finish."""

    EVERY_POINT = enum.auto()  # it tries other data or later steps, which may fail where an ordinary run has worked
    UNVERIFIED = enum.auto()  # it can add nothing where a real run or a failure speaks
    LEFT = enum.auto()  # it looks only at the points that no cover speaks for

    def points(self, known: Known) -> Points:
        if self is AtStake.UNVERIFIED:
            return known.unverified
        return known.left & known.runnable if self is AtStake.LEFT else known.points


@dataclass(frozen=True)
class Strategy:
    name: str  # reads well after "time ran out for", since a report may say so
    run: Callable[[Runner, Known], Iterable[Entry]]
    at_stake: AtStake = AtStake.EVERY_POINT
