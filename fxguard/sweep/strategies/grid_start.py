"""Begin the sweep of a grid with what the sweep of the batch has found."""

from __future__ import annotations

from collections.abc import Iterator

from ..entries import Entry, Excuse, Inferred, NeedsRealRuns, Unknown
from ..ledger import Known
from ..runner import Runner
from .strategy import Strategy


def carry_over(runner: Runner, known: Known) -> Iterator[Entry]:
    """Enter the example's run, the batch sizes that are excused, and whether fake tensors can be used."""
    batch_sweep = known.batch_sweep
    assert batch_sweep is not None
    example = runner.cover(batch_sweep.covers[0].trace)
    yield example.speaking_for(known.points.none)
    if not runner.has_reference:  # the sweep of the batch says why, and that holds at every length
        yield Unknown(known.points, "the example itself could not be run")
        return
    if excused := known.at(batch_sweep.excused.sizes):
        yield Excuse(example.trace, excused, "our batch of that size would fail at other lengths too")
        yield Inferred(excused)
    if any(cover.trace.needs_data for cover in batch_sweep.covers):
        yield NeedsRealRuns("it does something that fake tensors must not or cannot")
    elif runner.example.lists or not runner.example.regular:
        yield NeedsRealRuns("the shapes of its inputs do not follow from the batch size")


STRATEGY = Strategy("the other lengths", carry_over)
