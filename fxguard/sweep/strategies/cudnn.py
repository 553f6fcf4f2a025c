"""Leave undecided what may lie past a run for which cuDNN found no kernel.

Other strategies take such a run for one that ran out of memory, and let shapes speak for it. But the cause may also be
a limit of cuDNN's, which holds on any GPU and for larger sizes too.
"""

from __future__ import annotations

from collections.abc import Iterator

from ...contract.points import union_of
from ...core.shortcuts import Declined
from ..entries import Entry, Unknown
from ..ledger import Known
from ..runner import Runner
from .strategy import Strategy


def doubt_larger_runs(runner: Runner, known: Known) -> Iterator[Entry]:
    """Doubt the sizes from such a run upward, or on a grid every point that was not run."""
    if not runner.without_engine:
        yield Declined("cuDNN has refused no run")
    for case, reason in runner.without_engine.items():
        if known.batch_sweep is None:
            larger = known.at(known.sizes.above(case.size)) - known.really_run
            yield Unknown(larger | known.at([case.size]), reason)
        elif case not in union_of(entry.points for entry in known.batch_sweep.undecided):
            yield Unknown(known.points - known.points.among(runner.real), reason)


STRATEGY = Strategy("the runs that cuDNN refused", doubt_larger_runs)
