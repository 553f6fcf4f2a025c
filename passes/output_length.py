from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fxguard.rules import At, Call, Fault, Rule, Run, SizeSet, Study, Value, ops, tree
from fxguard.rules.lengths import common_step

_LEAST_LENGTHS = 2  # at which the two must be equal; a fixed length equals one of the input's by chance


class OutputLength(Rule):
    """An output is as long as the input at some lengths, and not at others.

    A codec or a segmentation network strides down and up again, and silently returns fewer samples or pixels unless
    the input is a multiple of its total stride. This is a warning, since the caller may allow for it.

    Not repaired: padding and cropping are the author's choice.
    """

    code = "FXG316"
    name = "output-length"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        if study.grid is None:
            return
        for path, value in study.example.outputs():
            for axis in study.grid.names[1:]:
                yield from filter(None, (_fault(study, path, dim, axis) for dim in range(value.rank)))


def _fault(study: Study, path: tree.Path, dim: int, axis: str) -> Fault | None:
    assert study.grid is not None
    equal, unequal, shown = SizeSet(), SizeSet(), None
    for run in study.runs:
        value = dict(run.outputs()).get(path)
        if run.failure or value is None or dim >= value.rank:
            continue
        known = _known(run, axis)
        differing = known & run.where(lambda at: _differ(run, value.shape[dim], axis, at))
        equal, unequal = equal | (known - differing), unequal | differing
        shown = shown or (value if differing else None)
    lengths = study.grid.sizes_on(axis, equal)
    if shown is None or shown.source is None or len(lengths) < _LEAST_LENGTHS or _keeps_the_last(shown.source):
        return None
    if lengths & study.grid.sizes_on(axis, unequal):  # so this dimension follows another axis
        return None
    step, call = common_step(lengths), _first_to_round(shown)
    padding = f"pad the {axis} to a multiple of {step}" if step > 1 else "pad the input"
    message = f"{tree.spell('Output', path)} is not as long as the input"
    suggestion = f"{padding}, and crop the result to the input's {axis}"
    return Fault.at(call, unequal, message, suggestion=suggestion, warning=True, detail="")


def _keeps_the_last(call: Call) -> bool:
    """As the cache of a sliding window does, with `keys[:, :, -window:]`."""
    if call.name != "__getitem__":
        return False
    subscript = call.args[1] if isinstance(call.args[1], tuple) else [call.args[1]]
    starts = [item.start for item in subscript if isinstance(item, slice) and item.stop is None]
    return any(type(start) is int and start < 0 for start in starts)


def _known(run: Run, axis: str) -> SizeSet:
    """A run that stands for other points by a pattern has the right lengths at its own length alone."""
    return run.where(lambda at: at(run.lengths[axis]) == run.point[axis]) if run.inferred else run.sizes


def _differ(run: Run, length: int, axis: str, at: At) -> Any:
    return at(length) != at(run.lengths[axis])


def _first_to_round(output: Value) -> Call:
    """The first layer on the way that leaves a shorter result. Failing that, the call that makes the output."""
    assert output.source is not None
    for call in reversed(output.source.ancestors()):
        if (
            call.name in ops.CONVOLUTIONS | ops.POOLINGS
            and call.outputs
            and 2 * call.outputs[0].shape[-1] <= call.inputs[0].shape[-1] + 1
        ):
            return call
    return output.source
