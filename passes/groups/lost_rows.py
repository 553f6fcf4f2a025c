from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fxguard.rules import At, Call, Case, Edit, Fault, Rule, Run, Site, Study, Value, ops, tree, union
from fxguard.rules.arguments import requested_shape
from fxguard.rules.axes import batch_axes, only_batch_axis

from .rule import Groups

_LEAST_SIZES = 2  # above one, at which every row must be there; a length can equal one size by chance
_SUGGESTION = "handle every row; zip(..., strict=True) raises where it would drop some"
_TRIM = "cut the padding off again, as in out[: len(x)]"


class LostRows(Rule):
    """Every sample is handled at some sizes, and not at others.

    An output has a row, or a list an item, for each sample up to 32, and 32 from there on. A loop over
    `zip(z[::2], z[1::2])` leaves out the last row of an odd batch. `z.view(2, -1)` cuts a sample of an odd batch in
    two. Nothing is raised.

    Rows that a mask or a ranking picks are not reported. It is a warning where a number in the data may decide how
    many rows there are, and where the rows that are left out still have another use. It is one too if the output
    comes from one sample alone, as after `out[-1]` where `out[:, -1]` was meant.

    Not repaired, since only the author knows what those rows should give.
    """

    code = "FXG309"
    name = "lost-rows"

    def find(self, study: Study) -> Iterator[Fault]:
        runs = [run for run in study.runs if run.size > 1 and not run.failure and run.case == Case(run.size)]
        faults = list(_in_outputs(study, runs)) or list(_in_loops(study, runs))
        faults += [*_cut_samples(study), *_one_sample(study, runs)]
        if faults:
            as_groups = union(fault.sizes for fault in Groups().find(study) if not fault.warning)
            yield from (fault for fault in faults if fault.sizes - as_groups)


@dataclass(frozen=True)
class _Rows:
    """An axis of an output, which has this many rows for each sample at some size."""

    path: tree.Path
    axis: int
    per_sample: int

    def length(self, run: Run) -> int | None:
        shape = _shapes(run).get(self.path, ())
        return shape[self.axis] if self.axis < len(shape) else None

    def differ(self, run: Run, at: At) -> Any:
        length = self.length(run)
        return length is not None and at(length) != self.per_sample * at(run.batch)

    def hold_everywhere(self, runs: list[Run]) -> bool:
        return not any(_is_ever(run, self.differ) for run in runs)


def _is_ever(run: Run, condition: Any) -> bool:
    """A run that stands for other sizes by a pattern has the right lengths at its own alone."""
    return bool(condition(run, int) or (not run.inferred and run.where(lambda at: condition(run, at))))


def _shapes(run: Run) -> dict[tree.Path, tuple[int, ...]]:
    """Of the tensors that the model returns. A list has its length as its shape."""
    return {**dict(_lists(run.output, ())), **{path: value.shape for path, value in run.outputs()}}


def _lists(node: Any, path: tree.Path) -> Iterator[tuple[tree.Path, tuple[int, ...]]]:
    if isinstance(node, list):
        yield path, (len(node),)
        return
    for key, item in tree.children(node) or ():
        yield from _lists(item, (*path, key))


def _candidates(runs: list[Run]) -> list[_Rows]:
    """The axes that have a whole number of rows for each sample, and the same one, at several sizes."""
    sizes: dict[_Rows, set[int]] = {}
    for run in runs:
        for path, shape in _shapes(run).items():
            for axis, length in enumerate(shape):
                if length and length % run.size == 0:
                    rows = _Rows(path, axis, int(length) // run.size)
                    found = sizes.setdefault(rows, set())
                    found.add(run.size)
                    if not run.real and not run.inferred:
                        alike = run.sizes - run.where(lambda at: rows.differ(run, at))
                        found.update(itertools.islice(alike, _LEAST_SIZES))
    return [rows for rows, found in sizes.items() if len(found) >= _LEAST_SIZES]


def _in_outputs(study: Study, runs: list[Run]) -> Iterator[Fault]:
    candidates = _candidates(runs)
    complete = {rows.path for rows in candidates if rows.hold_everywhere(runs)}
    seen = set()
    for rows in (rows for rows in candidates if rows.path not in complete):
        run = next(run for run in runs if _is_ever(run, rows.differ))
        value = dict(run.outputs()).get(rows.path)
        call = _first_with_length(value, value.shape[rows.axis]) if value else None
        if (value and value.selected) or (call and (_picks(study, call) or _makes_micro_batches(call, runs))):
            continue
        site, location = (call.site, call.location) if call else (Site(""), study.location())
        if location not in seen:
            seen.add(location)
            is_a_preview = bool(complete) and call is not None and call.name == "__getitem__"
            as_long = [other for other in runs if rows.length(other) == rows.length(run)]
            is_padded = (rows.length(run) or 0) > rows.per_sample * run.size
            yield Fault(
                site,
                location,
                study.where(rows.differ),
                f"{tree.spell('Output', rows.path)} does not have a row for each sample",
                run=run,
                suggestion=_TRIM if is_padded else _SUGGESTION,
                warning=is_a_preview or _data_may_decide(run, call, as_long),
            )


def _makes_micro_batches(call: Call, runs: list[Run]) -> bool:
    """Whether the step cuts its batch, and so gives the model one piece at a time."""
    is_in_a_loop = any((call.site, call.name, 1) in run.by_key for run in runs)
    return call.site.is_outside and (is_in_a_loop or call.name in ops.CUTS)


def _data_may_decide(run: Run, call: Call | None, as_long: list[Run]) -> bool:
    """Whether the model reads a number from its data before the call that sets the length."""
    so_far = set(run.calls[: run.calls.index(call) + 1] if call else run.calls)
    reads = [read for read in run.reads if read in so_far and read.name not in ops.QUESTIONS]
    return not all(_selects_other_counts(read, as_long) for read in reads)


def _selects_other_counts(read: Call, as_long: list[Run]) -> bool:
    """If so, in runs whose outputs are equally long, then its count does not decide their length."""
    twins = [run.by_key[read.key] for run in as_long if read.key in run.by_key]
    return read.selects and len({tuple(value.shape for value in twin.outputs) for twin in twins}) > 1


def _picks(study: Study, call: Call) -> bool:
    """Whether the call keeps rows that a mask or a ranking of the samples has chosen."""
    if call.selects or any(value.selected for value in call.inputs):
        return True
    return any(_picks_an_order(study, maker) for maker in (call, *call.ancestors()))


def _picks_an_order(study: Study, call: Call) -> bool:
    if call.name == "randperm":
        return True
    if call.name not in (*ops.RANKINGS, "multinomial"):
        return False
    x, dim = call.inputs[0], -1 if call.name == "multinomial" else call.given("dim", -1)
    return not isinstance(dim, int) or not x.rank or study.varying(call, x)[dim]


def _first_with_length(value: Value, length: int) -> Call | None:
    """The call that first gave a tensor this number of rows, on the way to this one."""
    call = value.source
    while call is not None:
        earlier = [v.source for v in call.inputs if v.source and any(_same_length(n, length) for n in v.shape[:2])]
        if not earlier:
            break
        call = earlier[0]
    return call


def _same_length(a: int, b: int) -> bool:
    return bool(a == b and getattr(a, "formula", None) == getattr(b, "formula", None))


def _in_loops(study: Study, runs: list[Run]) -> Iterator[Fault]:
    """A loop over the rows that takes them all at some sizes. Where it reads its data, it may skip some on purpose."""
    loops: dict[Any, list[Call]] = {}
    for run in runs:
        for call in run.calls:
            if call.name == "unbind" and call.outputs:
                loops.setdefault(call.key, []).append(call)
    for key, calls in loops.items():
        whole = {len(call.outputs) for call in calls if not _leaves_rows(call)}
        short = next(filter(_leaves_rows, calls), None)
        if (
            short is None
            or len(whole) < _LEAST_SIZES
            or any(read.location == short.location for read in short.run.reads)
        ):
            continue
        if any(piece.users for piece in short.outputs[_used(short) :]) or _may_stop_on_data(short):
            continue

        def is_short(run: Run, at: At) -> bool:
            return key in run.by_key and _leaves_rows(run.by_key[key])

        has_other_uses = len(short.inputs[0].users) > 1
        message = "A loop leaves the last rows out"
        yield Fault.at(short, study.where(is_short), message, suggestion=_SUGGESTION, warning=has_other_uses)


def _used(unbind: Call) -> int:
    """How many of its pieces are used, up to the first that is not."""
    returned = {value for _, value in unbind.run.outputs()}
    unused = (i for i, piece in enumerate(unbind.outputs) if not piece.users and piece not in returned)
    return next(unused, len(unbind.outputs))


def _leaves_rows(unbind: Call) -> bool:
    return _used(unbind) < len(unbind.outputs)


def _may_stop_on_data(unbind: Call) -> bool:
    run = unbind.run
    later = set(run.calls[run.calls.index(unbind) :])
    return any(read in later and read.site.module == unbind.site.module for read in run.reads)


def _cut_samples(study: Study) -> Iterator[Fault]:
    """A view into a fixed number of parts, each of which holds whole samples in the example."""
    for call in study.calls("view", "reshape"):
        wanted = requested_shape(call.args[1:], call.kwargs)
        if not call.outputs or call.run.raised or wanted[1:2] != [-1] or type(wanted[0]) is not int:
            continue
        parts, x = wanted[0], call.inputs[0]
        same = study.example.by_key.get(call.key)
        if parts < 2 or same is None or not x.rank or same.inputs[0].shape[0] % parts or parts in x.shape[1:]:
            continue
        if parts == study.example.size > 2:
            continue  # that is the batch size, written in
        axis = only_batch_axis(study, call, x)
        if axis and axis.dim == 0 and _is_fixed(study, call, parts) and math.prod(wanted[2:]) < math.prod(x.shape[1:]):
            sizes = call.where(lambda at: at(x.shape[0]) % parts > 0)
            message = f"{call.name}() into {parts} parts cuts a sample in two"
            yield Fault.at(call, sizes, message, suggestion=f"give each batch a multiple of {parts} rows")


def _is_fixed(study: Study, call: Call, parts: int) -> bool:
    return all(requested_shape(twin.args[1:], twin.kwargs)[:1] == [parts] for twin in study.twins(call))


def _one_sample(study: Study, runs: list[Run]) -> Iterator[Fault]:
    """`x[0]` is the only way from the samples to the outputs."""
    if not runs:
        return
    makers = [(value.source, value) for _, value in runs[0].outputs() if value.source]
    picks = [call for call in runs[0].calls if _picks_one_row(study, call)]
    if len(picks) != 1 or any(batch_axes(study, call, value) for call, value in makers):
        return
    reaching = runs[0].reached_from((call for call, _ in makers), backwards=True)
    if [call for call in reaching if _ends_the_batch(study, call)] == picks:
        suggestion = "index the axis after the batch, as in out[:, -1], unless the model takes one sample at a time"
        sizes = union(run.sizes for run in runs if picks[0].key in run.by_key).above(1)
        words = "write {}, unless the model takes one sample at a time"
        edit = Edit(picks[0], lambda written: written.with_operand(1, "", f":, {written.operand(1)}"), words)
        message = "Only one sample reaches the output"
        yield Fault.at(picks[0], sizes, message, suggestion=suggestion, edits=[edit], warning=True)


def _picks_one_row(study: Study, call: Call) -> bool:
    if call.name != "__getitem__" or len(call.inputs) != 1 or len(call.inputs[0].users) > 1:
        return False
    first = call.args[1][0] if isinstance(call.args[1], tuple) and call.args[1] else call.args[1]
    axis = only_batch_axis(study, call, call.inputs[0]) if type(first) is int else None
    return axis is not None and axis.dim == 0


def _ends_the_batch(study: Study, call: Call) -> bool:
    had_batch = any(batch_axes(study, call, value) for value in call.inputs)
    return had_batch and not any(batch_axes(study, call, value) for value in call.outputs)
