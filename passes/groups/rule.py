from __future__ import annotations

import math
import numbers
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fxguard.rules import Call, Edit, Failure, Fault, Kind, Rule, Run, SizeSet, Study, Value, Written, ops, union
from fxguard.rules.arguments import requested_shape
from fxguard.rules.axes import cut_axis, only_batch_axis
from fxguard.rules.complaints import is_about_unpacking
from fxguard.rules.lengths import common_step
from fxguard.rules.shapes import is_literal, splits_rows

_UNEVEN = "The batch does not divide into the groups it is cut into"
_PACKED = "Several samples are laid side by side in one row"
_UNPACKING = "keep a row for each sample, as x.view(x.size(0), -1) does, unless they are meant to share one"


@dataclass
class _Cut:
    """A tensor whose batch axis is cut into pieces."""

    whole: Value
    axis: int
    calls: list[Call]

    @property
    def pieces(self) -> list[Value]:
        return [piece for call in self.calls for piece in call.outputs if piece.rank == self.whole.rank]

    @property
    def is_uneven(self) -> bool:
        lengths = [piece.shape[self.axis] for piece in self.pieces]
        return len(set(lengths)) > 1 or 0 in lengths


class Groups(Rule):
    """The batch is cut into groups or halves, and must be a multiple of their number or size.

    Minibatch standard deviation and `chunk(2)` over two views are the usual cases. With a remainder the model raises,
    silently loses the last rows, or pairs one row with several. Lost rows are a warning if the whole tensor has another
    use too. So is a `view(-1, width)` that lays several samples side by side in one row, at the sizes where it runs.

    Not repaired: a smaller group, one large group and padding all give different results.
    """

    code = "FXG303"
    name = "groups"

    def find(self, study: Study) -> Iterator[Fault]:
        cuts = {run: list(_cuts(study, run)) for run in study.runs}
        for failure in study.failures:
            if call := _cause(study, failure, cuts[failure.run]):
                yield _fault(study, call, failure.sizes, explains=[failure])
        for run in study.runs:
            yield from (_fault(study, call, run.sizes) for call in _mispaired(study, cuts[run]))
        for call in study.calls("unfold"):
            if (
                len(call.args) == 4
                and call.outputs
                and all(isinstance(argument, numbers.Integral) for argument in call.args[1:])
                and call.args[2] == call.args[3]
                and study.varying(call, call.inputs[0])[call.args[1]]
            ):
                rows, step = call.inputs[0].shape[call.args[1]], call.args[3]
                if rows == call.run.size:
                    yield _fault(study, call, call.where(lambda at: at(rows) % step > 0))
        for call in study.calls("view", "reshape"):
            if call.outputs and not call.run.raised and _packs_samples(study, call):
                yield Fault.at(call, call.run.sizes, _PACKED, suggestion=_UNPACKING, warning=True)
        yield from _lost_rows(study, [cut for run in study.runs for cut in cuts[run]])


def _packs_samples(study: Study, call: Call) -> bool:
    """Whether a `view(-1, width)` has room for several samples in a row, and gives them no axis of their own."""
    if call.name not in ("view", "reshape") or not call.inputs or call.inputs[0].rank < 2:
        return False
    x, wanted = call.inputs[0], requested_shape(call.args[1:], call.kwargs)
    if wanted[:1] != [-1] or x.shape[0] != call.run.size or not all(type(n) is int for n in (*wanted, *x.shape[1:])):
        return False
    sample, widths = math.prod(x.shape[1:]), [math.prod(wanted[start:]) for start in range(1, len(wanted))]
    if sample < 2 or not widths or widths[0] <= sample or sample in widths:
        return False
    return is_literal(study, call) and only_batch_axis(study, call, x) == (0, 1)


def _fault(study: Study, call: Call, sizes: SizeSet, message: str = _UNEVEN, **fields: Any) -> Fault:
    if _packs_samples(study, call):  # a multiple would only hide that
        return Fault.at(call, sizes, message, suggestion=_UNPACKING, **fields)
    working = study.sizes - sizes - union(failure.sizes for failure in study.failures)
    step = common_step(working.above(sizes.first))
    if step == 1:
        suggestion = "handle the rows that fill no whole group apart"
        return Fault.at(call, sizes, message, suggestion=suggestion, **fields)

    def whole_groups(written: Written) -> str:
        rows = written.operand(0, "input")
        if call.inputs[0].shape[:1] != (call.run.size,):
            raise LookupError("its first axis is not the batch")
        return str(rows.then(f"[: len({rows}) // {step} * {step}]"))

    suggestion = f"give each batch a multiple of {step} rows"
    edit = Edit(call, whole_groups, f"{suggestion}, or handle the rows after {{}} apart")
    return Fault.at(call, sizes, message, suggestion=f"{suggestion}, or handle the remainder", edits=[edit], **fields)


def _cuts(study: Study, run: Run) -> Iterator[_Cut]:
    found: dict[tuple[Value, int], list[Call]] = {}
    for call in run.calls:
        if (
            call.name in (*ops.CUTS, "narrow", "__getitem__")
            and not call.by_repair
            and (axis := cut_axis(call)) is not None
        ):
            found.setdefault((call.inputs[0], axis), []).append(call)
    for (whole, axis), calls in found.items():
        if whole.shape[axis] % run.size == 0 and study.varying(calls[0], whole)[axis]:
            twins = [(t.inputs[0].shape, t.run.size) for t in study.twins(calls[0]) if t.inputs[0].rank == whole.rank]
            if all(shape[axis] * run.size == whole.shape[axis] * size for shape, size in twins):
                yield _Cut(whole, axis, calls)


def _cause(study: Study, failure: Failure, cuts: list[_Cut]) -> Call | None:
    if failure.call and failure.kind is Kind.RAISES and splits_rows(study, failure.call):
        return failure.call
    before = set(failure.ancestors()) if cuts else set()
    for cut in cuts:
        if not failure.call and cut.calls[-1].location == failure.location and is_about_unpacking(failure):
            return cut.calls[-1]
        if cut.is_uneven and before.intersection(cut.calls) and _is_even_elsewhere(study, cut):
            return cut.calls[0]
    return None


def _is_even_elsewhere(study: Study, cut: _Cut) -> bool:
    for run in study.runs:
        twins = [twin for call in cut.calls if (twin := run.by_key.get(call.key))]
        if twins and not run.failure and not _Cut(twins[0].inputs[0], cut.axis, twins).is_uneven:
            return True
    return False


def _mispaired(study: Study, cuts: list[_Cut]) -> Iterator[Call]:
    """Halves of two rows and one broadcast against each other, where halves of three and two would raise."""
    for cut in cuts:
        if cut.is_uneven and any(piece.shape[cut.axis] == 1 for piece in cut.pieces):
            for call in {later for first in cut.calls for later in first.descendants()}:
                if call.name in ops.ELEMENTWISE and call.outputs and len(call.inputs) > 1:
                    a, b = call.inputs[0], call.inputs[-1]
                    alike = any(
                        t.inputs[0].shape == t.inputs[-1].shape != a.shape for t in study.twins(call) if t.outputs
                    )
                    both_vary = any(study.varying(call, a)) and any(study.varying(call, b))
                    if (
                        a.shape != b.shape
                        and a.rank == b.rank
                        and alike
                        and both_vary
                        and _is_even_elsewhere(study, cut)
                    ):
                        yield cut.calls[0]


def _lost_rows(study: Study, cuts: list[_Cut]) -> Iterator[Fault]:
    """Yield a fault for pieces that take every row at some sizes, and leave rows unused at smaller ones."""
    by_key: dict[Any, list[tuple[_Cut, SizeSet, bool]]] = {}
    overlapping = set()  # as in x[1:] - x[:-1], which is no cut into groups
    for cut in cuts:
        run = cut.calls[0].run
        if run.raised:
            continue
        returned = {value for _, value in run.outputs()}
        used = [piece.shape[cut.axis] for piece in cut.pieces if piece.users or piece in returned]
        rows = cut.whole.shape[cut.axis]
        lossy = run.where(lambda at: sum(map(at, used)) < at(rows))
        # In an inferred run, a length that has no formula is right at the run's own size alone.
        if sum(used) > rows or (not run.inferred and run.where(lambda at: sum(map(at, used)) > at(rows))):
            overlapping.add(cut.calls[0].key)
        by_key.setdefault(cut.calls[0].key, []).append((cut, lossy, sum(used) == rows))
    for group in (group for key, group in by_key.items() if key not in overlapping):
        lossy = union(sizes for _, sizes, _ in group)
        whole = union(c.calls[0].run.sizes - sizes for c, sizes, _ in group)
        whole |= [c.calls[0].run.size for c, _, exact in group if exact]
        # A proof has the right lengths at all its sizes, so it may show a whole group where no run has met one.
        is_proven_whole = any(not c.calls[0].run.inferred and c.calls[0].run.sizes - sizes for c, sizes, _ in group)
        if lossy and whole.last > max(lossy.first, 1) and (is_proven_whole or any(exact for _, _, exact in group)):
            call = next(cut for cut, sizes, _ in group if sizes).calls[0]
            others = {user.name for cut, sizes, _ in group if sizes for user in set(cut.whole.users) - set(cut.calls)}
            if "__getitem__" in others:
                continue  # the remainder is picked out by its index
            failures = [c.calls[0].run.failure for c, sizes, _ in group if sizes and c.calls[0].run.failure]
            message = "Rows that do not fill a group are silently dropped"
            yield _fault(study, call, lossy, message, explains=failures, warning=bool(others))
