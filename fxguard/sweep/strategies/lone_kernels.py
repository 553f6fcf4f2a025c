"""Call each kernel alone at the numbers of rows that the covers give it. No run on fake tensors calls one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ...contract.cover import Basis
from ...contract.points import Points
from ...contract.records import Kind, Symptom
from ...core.shortcuts import Declined
from ..entries import Entry, Hidden, Unknown
from ..kernels.catalog import KernelUse
from ..ledger import Known
from ..pattern import UNKNOWN, Label, Pattern
from ..runner import Runner
from .strategy import Strategy


def probe_kernels(runner: Runner, known: Known) -> Iterator[Entry]:
    """Find where a kernel raises or silently gives wrong values, which the runs of the model may not have seen."""
    catalog = runner.kernels
    uses, most_rows = catalog.uses(known.covers), catalog.most_rows(known.covers)
    if not uses:
        yield Declined("the model calls no kernel that has rows")
    patterns = {each: each.pattern(most_rows[each], runner.clock) for each in catalog.known if each in most_rows}
    for use in uses:
        yield from _outcomes(use, patterns[use.kernel])


def _outcomes(use: KernelUse, pattern: Pattern) -> Iterator[Entry]:
    """Yield what a kernel's pattern means for the points of the cover that calls it."""
    cover, call = use.cover, use.call
    has_run = cover.basis is Basis.RAN  # and so has seen whether the call raises

    def where(label: Label) -> Points:
        numbers = cover.where(lambda at: pattern.matches(np.asarray(at(use.rows)), lambda other: other == label))
        return Points(cover.points.grid, numbers)

    for kind in (Kind.VALUES,) if has_run else (Kind.VALUES, Kind.RAISES):
        failed = [rows for rows, label in pattern.probes.items() if label == kind]
        if failed and (points := where(kind)):
            first = min([rows for rows in failed if rows >= min(use.rows, 2)] or failed)
            symptom = Symptom(kind, use.kernel.errors[first], call.site, call.location, call, call.inputs)
            yield Hidden(cover.trace, symptom, points, inferred=pattern.confirmed and not has_run, despite_runs=True)
    if (pattern.cut_short or not has_run) and (points := where(UNKNOWN)):
        yield Unknown(points, f"{call.name} could not be probed at that many rows within the limits on time and memory")


STRATEGY = Strategy("probing a kernel", probe_kernels)
