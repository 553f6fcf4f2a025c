"""Notice a step whose output has an earlier batch's rows. Kept rows broadcast against a single new one, silently."""

from __future__ import annotations

from ...contract.cover import Cover
from ...contract.records import Call, Case, Kind, Symptom
from ...core import tree
from ...core.wording import counted
from ...repair import Site
from ..runner import Runner


def stale_rows(runner: Runner, cover: Cover) -> Symptom | None:
    """Return the symptom if an output of a sequence's last step has as many rows as one of the steps before it."""
    size, earlier = cover.size, set(cover.case.before) - {cover.size}
    for path, value in cover.trace.results.items():
        if not earlier & set(value.shape):
            continue
        fresh = runner.run(Case(size)).trace.results.get(path)
        if fresh is None or fresh.rank != value.rank or size not in fresh.shape:
            continue
        rows = value.shape[fresh.shape.index(size)]
        if rows in earlier:
            message = (
                f"{tree.spell('output', path)} has {counted(rows, 'row')} for a batch of {size}, and nothing is raised"
            )
            call = next((call for call in cover.trace.calls if _joins(call, size, rows)), value.source)
            site, location = (call.site, call.location) if call else (Site(""), runner.program.location())
            return Symptom(Kind.SHAPE, message, site, location, call, call.inputs if call else ())
    return None


def _joins(call: Call, size: int, rows: int) -> bool:
    """Whether a call has operands with both numbers of rows."""
    return all(any(length in value.shape for value in call.inputs) for length in (size, rows))
