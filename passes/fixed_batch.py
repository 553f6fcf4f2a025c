from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

from fxguard.rules import Call, Edit, Failure, Fault, Kind, Role, Rule, Run, Site, SizeSet, Study, Value, Written, union
from fxguard.rules.arguments import requested_shape
from fxguard.rules.axes import only_batch_axis
from fxguard.rules.shapes import is_literal, splits_rows
from fxguard.rules.writing import length

_MAKERS = frozenset({"zeros", "ones", "empty", "rand", "randn", "full", "arange", "eye"})
_FIRST_INPUT = (0, 0)  # its path in (args, kwargs)


class FixedBatch(Rule):
    """A batch size is written into the model.

    It may be in a `view`, an RNN's initial state, a buffer or a mask. At other sizes the model raises, or silently
    mixes samples or returns the wrong number of rows.

    Not repaired, since only the author knows what the constant should follow. Take it from the input, as in
    `x.size(0)`.
    """

    code = "FXG301"
    name = "fixed-batch"

    def find(self, study: Study) -> Iterator[Fault]:
        size = study.example.size
        for call in study.example.calls:
            if call.name in ("view", "reshape") and _names_the_batch(study, call):
                twins = [twin for run in study.runs if (twin := run.by_key.get(call.key))]
                failures = [f for f in study.failures if any(c.key == call.key for c in f.ancestors())]
                leads = call.outputs and call.outputs[0].shape[:1] == call.inputs[0].shape[:1] == (size,)
                if failures or (size > 2 and leads) or (size > 1 and _output_ignores_the_batch(study, call)):
                    sizes = union(_counted_sizes(twin.run) for twin in twins) - [size]
                    message = f"{call.name}() has batch size {size} written into it, which is wrong"
                    suggestion = "take the size from the input, as in x.view(x.size(0), -1)"
                    edit = Edit(call, functools.partial(_with_its_own_rows, study, call))
                    yield Fault.at(call, sizes, message, suggestion=suggestion, edits=[edit], explains=failures)
        yield from _joined_into_one_row(study)
        for failure in study.failures:
            if failure.kind is Kind.RAISES and (constant := _constant_operand(study, failure)):
                origin = _origin(constant)
                what = origin.name[:1].upper() + origin.name[1:]
                edits = []
                if isinstance(origin, Call):
                    what = f"The tensor from {origin.name}()"
                    edits = [Edit(origin, functools.partial(_with_the_inputs_rows, study, origin))]
                yield Fault.at(
                    origin if isinstance(origin, Call) else failure,
                    failure.sizes | _silently_broadcast(study, failure),
                    f"{what} is sized for batch {size}, which is wrong",
                    detail=f"shape {tuple(map(int, constant.shape))}",
                    suggestion=f"build it in forward, with the input's size in place of {size}",
                    edits=edits,
                    explains=[failure],
                )


def _counted_sizes(run: Run) -> SizeSet:
    """A failure may have been excused, as where only the first step of a job runs that line."""
    return run.sizes & run.failure.sizes if run.failure else run.sizes


def _joined_into_one_row(study: Study) -> Iterator[Fault]:
    """Yield each `view(1, -1)` that lays the samples side by side, if an output stays so."""
    for call in study.calls("view", "reshape"):
        wanted = requested_shape(call.args[1:], call.kwargs)
        if (
            call.run.size == 1
            or call.run.raised
            or wanted[:1] != [1]
            or -1 not in wanted
            or not is_literal(study, call)
        ):
            continue
        before, after = (only_batch_axis(study, call, value) for value in (call.inputs[0], call.outputs[0]))
        if before is None or after is None or before.dim or after.per_sample <= before.per_sample:
            continue
        later = {call, *call.descendants()}
        outputs = [(value.source, value) for _, value in call.run.outputs() if value.source in later]
        axes = [
            source and value.shape[:1] == (1,) and only_batch_axis(study, source, value) for source, value in outputs
        ]
        if any(axis and axis.per_sample > 1 for axis in axes):
            suggestion = "take the size from the input, as in x.view(x.size(0), -1)"
            edit = Edit(call, lambda written: _with_length(written, 1, 0, str(length(written.operand(0, "input"), 0))))
            message = f"{call.name}() has batch size 1 written into it, which is wrong"
            yield Fault.at(call, call.run.sizes.above(1), message, suggestion=suggestion, edits=[edit])


def _with_its_own_rows(study: Study, call: Call, written: Written) -> Written:
    x, wanted = call.inputs[0], requested_shape(call.args[1:], call.kwargs)
    axis = study.varying(call, x).index(True)
    rows = length(written.operand(0, "input"), axis)
    if x.shape[axis] in wanted:
        return _with_length(written, 1, wanted.index(x.shape[axis]), str(rows))
    size = study.example.size
    return _with_length(written, 1, wanted.index(size), f"{rows} // {x.shape[axis] // size}")


def _with_the_inputs_rows(study: Study, call: Call, written: Written) -> Written:
    if call.name.removeprefix("new_") not in _MAKERS:
        raise LookupError("it takes no shape")
    first = int(call.name.startswith("new_"))
    rows = _number_of_rows(study, call, written)
    return _with_length(written, first, call.outputs[0].shape.index(study.example.size), rows)


def _number_of_rows(study: Study, call: Call, written: Written) -> str:
    """Return an expression that is known to give the batch size at the call's line."""
    if call.name.startswith("new_"):
        axis = only_batch_axis(study, call, call.inputs[0])
        if axis is not None and axis.per_sample == 1:
            return str(length(written.operand(0, "input"), axis.dim))
    # What another function is given is not recorded, so its first parameter may be anything.
    is_in_the_roots_forward = call.site.caller == Site("")
    if is_in_the_roots_forward and written.parameters and _FIRST_INPUT in study.inputs.axes:
        return f"{written.parameters[0]}.size({study.inputs.axes[_FIRST_INPUT]})"
    raise LookupError("no tensor there is known to hold the batch")


def _with_length(written: Written, first: int, axis: int, text: str) -> Written:
    """In a shape that starts at operand `first`, as one tuple or as several numbers."""
    with contextlib.suppress(LookupError):
        shape = written.operand(first)
        if shape.text.startswith(("(", "[")):
            return written.with_operand(first, "", shape.with_item([axis], lambda _: text))
    return written.with_operand(first + axis, "", text)


def _names_the_batch(study: Study, call: Call) -> bool:
    wanted, x = requested_shape(call.args[1:], call.kwargs), call.inputs[0]
    if not any(isinstance(n, int) and n > 0 and n % study.example.size == 0 for n in wanted) or not is_literal(
        study, call
    ):
        return False
    varying = study.varying(call, x)
    lengths = [n for n, varies in zip(x.shape, varying, strict=True) if varies]
    named = any(n == length or (n == study.example.size and length % n == 0) for n in wanted for length in lengths)
    return named and not splits_rows(study, call) and (-1 not in wanted or not _passes_rows_on(study, call))


def _passes_rows_on(study: Study, call: Call) -> bool:
    """As in view(-1, 8), where -1 is the batch and 8 only happens to equal it."""
    wanted, x = requested_shape(call.args[1:], call.kwargs), call.inputs[0]
    return wanted.index(-1) <= study.varying(call, x).index(True)


def _output_ignores_the_batch(study: Study, call: Call) -> bool:
    reached = {value for later in (call, *call.descendants()) for value in later.outputs}
    for path, value in study.example.outputs():
        if value in reached and value.shape[:1] == (study.example.size,):
            others = [
                dict(run.outputs()).get(path) for run in study.runs if not run.raised and run.size != study.example.size
            ]
            if any(other and other.shape[:1] == value.shape[:1] for other in others):
                return True
    return False


def _constant_operand(study: Study, failure: Failure) -> Value | None:
    """An operand that no input reaches, with a length that is a multiple of the one size that works."""
    size = study.example.size
    if any(not run.failure and (run.sizes | [run.size]) - [1, size] for run in study.runs):
        return None
    for value in failure.operands:
        source, roots = value.source, _roots(value)
        if any(root.role is Role.INPUT for root in roots) or (source and any(study.varying(source, value))):
            continue
        is_weight = any(root.role is Role.PARAMETER for root in roots)
        if is_weight and failure.call and failure.call.name in ("linear", "matmul", "embedding", "conv2d"):
            continue
        if any(n == size if is_weight or size == 1 else n and n % size == 0 for n in value.shape[:2]):
            return value
    return None


def _roots(value: Value) -> set[Value]:
    """The inputs, weights and buffers that a tensor is made from. `x.new_zeros(...)` takes only a type from `x`."""
    seen, frontier = {value}, [value]
    while frontier:
        source = frontier.pop().source
        if source and not source.name.startswith("new_"):
            frontier += set(source.inputs) - seen
            seen.update(source.inputs)
    return {root for root in seen if root.source is None}


def _origin(value: Value) -> Call | Value:
    """The call that made the tensor from nothing, or the buffer that it comes from."""
    while value.source and value.source.inputs and not value.source.name.startswith("new_"):
        value = value.source.inputs[0]
    return value.source or value


def _silently_broadcast(study: Study, failure: Failure) -> SizeSet:
    """One row does not raise against a constant of many rows: it becomes that many."""
    if failure.call is None:
        return SizeSet()
    twins = [twin for twin in study.twins(failure.call) if twin.outputs and twin.run.size == 1 != study.example.size]
    return union(twin.run.sizes for twin in twins)
