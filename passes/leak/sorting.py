"""Find rows that are sorted and never put back, so that each sample gets another's result."""

from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Call, Run, Study, Value, ops
from fxguard.rules.axes import batch_axes

from .suspects import Mistake
from .trail import Trail

SORTED = Mistake(
    "Rows are sorted and never put back, so a sample gets another's result",
    "undo the order with its inverse, as in out[order.argsort()], or return the order too",
)
_TAKING_ROWS = frozenset({"__getitem__", "index_select", "gather", "take_along_dim", "stack", "pad_sequence"})


def may_sort(study: Study, run: Run) -> bool:
    """Whether the model ranks its samples, or may do so in Python. A cheap one is tried if it reads them in any way."""
    is_cheap = study.example.trace.cost <= study.policy.sorting_cost
    has_read = any(is_cheap or read.name in (*ops.TO_ARRAYS, "tolist") for read in run.reads)
    return has_read or any(_ranks_samples(study, call) for call in run.calls)


def _ranks_samples(study: Study, call: Call) -> bool:
    if call.name not in ops.RANKINGS or not call.inputs or not call.inputs[0].rank:
        return False
    keys, dim = call.inputs[0], call.given("dim", -1)
    return isinstance(dim, int) and batch_axes(study, call, keys) == [(dim % keys.rank, 1)]


class RowOrder:
    def __init__(self, trail: Trail) -> None:
        self.trail, self.run = trail, trail.run

    def never_put_back(self) -> Iterator[Call]:
        """Yield the calls that leave an output in sorted order. A step that sorts its batch knows that it has."""
        for value in self.trail.moved_outputs():
            mover = self._first_mover(self._since_they_were_in_place([value]))
            if mover and self.sorts(mover) and not mover.site.is_outside and not self._returns_the_order(mover):
                yield mover

    def mover_before(self, call: Call) -> Call | None:
        """Return the call that has moved whole rows on the way to this one, if they have not been put back."""
        if any(map(self.trail.is_moved, call.inputs)):
            return self._first_mover(self._since_they_were_in_place(call.inputs))
        mover = self._first_mover(call.ancestors())  # moved rows may since have been joined to others
        return mover if mover and not self.sorts(mover) else None

    def _since_they_were_in_place(self, values: list[Value]) -> list[Call]:
        """Return the calls that lead to these tensors from the last whose rows were in order, latest first."""
        waiting, found = list(values), set()
        while waiting:
            value = waiting.pop()
            owners = self.trail.owners_of(value)
            if value.source and value.source not in found and not (owners and owners.are_in_place):
                found.add(value.source)
                waiting += value.source.inputs
        return self.run.in_order(found)[::-1]

    def _first_mover(self, latest_first: list[Call]) -> Call | None:
        for call in reversed(latest_first):
            if call.name not in ops.RANKINGS and any(map(self.trail.is_moved, call.outputs)):
                return call
        return None

    def sorts(self, mover: Call) -> bool:
        """Whether the call takes rows in an order that the samples' values have decided."""
        if mover.name == "cat":  # of the rows of each class or expert
            return any(value.selected for value in mover.inputs)
        if mover.name not in _TAKING_ROWS:
            return False
        if any(run.trace.drew_in_python for run in self.trail.study.runs):
            return False
        indices = [value for value in mover.inputs[1:] if not value.dtype.is_floating_point]
        behind = [call for index in indices for call in index.makers()]
        if any(ops.draws(call.name) for call in behind):
            return False
        if any(_ranks_samples(self.trail.study, call) for call in behind):
            return True
        is_from_python = all(not call.inputs for call in behind) and all(call.name != "arange" for call in behind)
        return is_from_python and self._follows_a_read(mover)

    def _follows_a_read(self, mover: Call) -> bool:
        """Whether Python has read the samples, and then gives an array as the order, or numbers that follow them."""
        earlier = set(self.run.calls[: self.run.calls.index(mover)])
        reads = [read for read in self.run.reads if read in earlier and read.inputs]
        if not reads or any(len(self.trail.axes(read, read.inputs[0])) > 1 for read in reads):
            return False
        takers = [mover, *(value.source for value in mover.inputs if value.source)]
        return any(read.name in ops.TO_ARRAYS for read in reads) or any(map(self.trail.has_other_numbers, takers))

    def _returns_the_order(self, mover: Call) -> bool:
        """Whether whole numbers come back in the new order, as the order itself or the labels do."""
        rankings = {call for call in mover.ancestors() if call.name in ops.RANKINGS}

        def tells(value: Value) -> bool:
            if value.dtype.is_floating_point or value.source in rankings:
                return value.source in rankings and not value.dtype.is_floating_point
            return self.trail.is_moved(value) or value in mover.inputs or not rankings.isdisjoint(value.makers())

        return any(tells(value) for _, value in self.run.outputs())
