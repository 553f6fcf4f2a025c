"""Follow mixed values back from the outputs, to the calls that mixed them."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from fxguard.rules import Call, Edit, Role, Run, Study, Value, Written, ops, tree
from fxguard.rules.axes import BatchAxis, batch_axes, only_batch_axis

from .owners import Owners, Profiles, owners
from .suspects import ATTENTION, TILING, VIEWS, Mistake, ahead, mistakes

_PICKING = frozenset({"__getitem__", "index_select", "gather"})
_ROW_BY_ROW = frozenset({"__getitem__", "unbind", "select", "split", "chunk"})
# The starts of the names of ops that move rows by their values, or add in an order that changes on a GPU.
_UNORDERED = ("sort", "argsort", "topk", "scatter", "index_add", "index_put", "index_reduce", "cumsum", "embedding_bag")
_TILED = Mistake(
    "repeat() lays the samples out in turn, where each one's rows should lie together",
    "use repeat_interleave along that axis",
)
_OUT_OF_STEP = Mistake(
    "Rows are paired with those of other samples",
    "flatten both operands in the same order, with a permute before the reshape",
)
_FLAT_INDEX = Mistake(
    "An index reads from other samples", "add each sample's offset to the index, or use gather", may_fit=True
)


class Output(NamedTuple):
    path: tree.Path
    value: Value
    axis: BatchAxis


def sample_outputs(study: Study, run: Run) -> Iterator[Output]:
    """Those with a row for each sample. For an array, `value` is the tensor that became it."""
    arrays = {call.inputs[0].shape: call.inputs[0] for call in run.reads if call.name in ops.TO_ARRAYS}
    for path, returned in run.outputs():
        value = returned if returned.source else arrays.get(returned.shape, returned)
        if value.source and (axis := only_batch_axis(study, value.source, value)):
            yield Output(path, value, axis)


class Trail:
    """`runs` and `profiles` are of the mixed batch, of all a and of all b."""

    def __init__(self, study: Study, runs: Sequence[Run], profiles: Sequence[Profiles]) -> None:
        self.study, self.runs, self.run, self.profiles = study, runs, runs[0], profiles
        self.is_broken = False  # some tensor on the way had other shapes for other rows
        self.axes = functools.cache(functools.partial(batch_axes, study))
        self.outputs = list(sample_outputs(study, self.run))

    @functools.cached_property
    def is_exact(self) -> bool:
        """Whether rounding cannot differ between the runs. A 16-bit type's usual slack would hide a weak leak.

        It can where rows move or are summed in an order that their values decide, and after a statistic of the batch.
        """
        sources = [output.value.source for output in self.outputs if output.value.source]
        calls = self.run.reached_from(sources, backwards=True)
        if self.run.reads or not any(value.dtype.itemsize == 2 for call in calls for value in call.outputs):
            return False
        return not any(call.is_kernel or call.name.startswith(_UNORDERED) or self.is_statistic(call) for call in calls)

    def is_blind(self) -> bool:
        """Whether the two samples give the same outputs, so that to mix them would change nothing."""
        _, all_a, all_b = self.profiles
        found = (
            owners((all_a, all_a, all_b), path, axis.dim, self.run.size, self.is_exact)
            for path, _, axis in self.outputs
        )
        return all(entry is not None and entry.like_b.all() for entry in found)

    def mixed_outputs(self) -> list[Value]:
        return [output.value for output in self.outputs if self._is_mixed(output.path, [output.axis])]

    def moved_outputs(self) -> list[Value]:
        """Those whose rows are whole, and in another order than the samples."""
        return [output.value for output in self.outputs if self.is_moved(output.value)]

    def has_moved_inputs(self) -> bool:
        """Whether the batch itself is in another order than was asked for, as where its lengths must stay sorted."""
        inputs = {value for call in self.run.calls for value in call.inputs if value.role is Role.INPUT}
        return any(map(self.is_moved, inputs))

    def is_moved(self, value: Value) -> bool:
        found = self.owners_of(value)
        return found is not None and found.are_moved

    def is_given_faint_mixing(self, call: Call) -> bool:
        """Whether a float operand is mixed by less than its type's rounding, so that any call may make that show."""
        for position, value in enumerate(call.inputs):
            axes = self.axes(call, value)
            if value.dtype.is_floating_point and len(axes) == 1:
                found = owners(self.profiles, (call.key, position), axes[0].dim, self.run.size, is_exact=True)
                if found is not None and not (found.like_a | found.like_b).all():
                    return True
        return False

    def has_other_numbers(self, call: Call) -> bool:
        """Whether the Python numbers that a call is given differ between the three runs."""
        twins = [run.by_key[call.key] for run in self.runs if call.key in run.by_key]
        leaves = [[leaf for _, leaf in tree.leaves((twin.args, twin.kwargs))] for twin in twins]
        return len({tuple(repr(leaf) for leaf in each if isinstance(leaf, (int, float))) for each in leaves}) > 1

    def owners_of(self, value: Value) -> Owners | None:
        """Return whose slices a tensor holds when it is last used. None for a table, and where that is not known."""
        place: Hashable
        if output := next((each for each in self.outputs if each.value is value), None):
            place, axes = output.path, [output.axis]
        elif value.users:
            user = value.users[-1]
            place, axes = (user.key, user.inputs.index(value)), self.axes(user, value)
        else:
            return None
        if len(axes) > 1:
            return None
        return owners(self.profiles, place, axes[0].dim if axes else 0, self.run.size, self.is_exact)

    def may_be_mixed(self, call: Call, position: int) -> bool:
        """Whether an operand is mixed, is a table of pairs, or has other shapes for other rows.

        So may one with no batch axis that follows the samples, since the maximum of a batch is one sample's value.
        """
        value = call.inputs[position]
        axes, place = self.axes(call, value), (call.key, position)
        if value.role is Role.PARAMETER:
            return False
        found = owners(self.profiles, place, 0, self.run.size, self.is_exact)
        follows_samples = not axes and found is not None and not (found.like_a & found.like_b).all()
        return self._is_mixed(place, axes) or found is None or len(axes) > 1 or follows_samples

    def known_mistakes(self) -> dict[Call, Mistake]:
        """Those that reach an output with a row for each sample, and have no error before them."""
        by_shapes = mistakes(self.study, self.run)
        found: dict[Call, Mistake] = {}
        for call in self.run.in_order(self._mixed_calls()):
            blamed, mistake = self._interleaving(call) or (call, by_shapes.get(call))
            if mistake is not None:
                found[blamed] = mistake
        errors = [call for call, mistake in found.items() if not mistake.warning]
        later = set(self.run.reached_from(user for call in errors for v in call.outputs for user in v.users))
        return {call: mistake for call, mistake in found.items() if call not in later}

    def _mixed_calls(self) -> set[Call]:
        """The calls whose results are mixed, and stay so all the way to an output."""
        waiting = self.mixed_outputs()
        found: set[Call] = set()
        while waiting:
            for call in makers(waiting.pop()):
                if call not in found and not self.is_statistic(call):
                    found.add(call)
                    waiting += self._mixed_inputs(call)
        return found

    def _mixed_inputs(self, call: Call) -> Iterator[Value]:
        for position, value in enumerate(call.inputs):
            if value.source is not None and self._is_mixed((call.key, position), self.axes(call, value)):
                yield value

    def _is_mixed(self, place: Hashable, axes: list[BatchAxis]) -> bool:
        if len(axes) > 1:
            return False  # a table of pairs, which is meant
        found = owners(self.profiles, place, axes[0].dim if axes else 0, self.run.size, self.is_exact)
        self.is_broken |= found is None
        return found is not None and not (found.are_apart if axes else found.has_one_owner)

    def is_statistic(self, call: Call) -> bool:
        """Whether the call sums the batch up. What it is given may then be in any order."""
        if call.name in _ROW_BY_ROW or not call.outputs or not any(self.axes(call, v) for v in call.inputs):
            return False
        return not any(self.axes(call, value) for value in call.outputs)

    def _apart(self, call: Call, position: int) -> tuple[BatchAxis, Owners] | None:
        """The batch axis and the owners of an operand that still keeps its samples apart."""
        axes = self.axes(call, call.inputs[position])
        if len(axes) != 1 or not axes[0].per_sample:
            return None
        found = owners(self.profiles, (call.key, position), axes[0].dim, self.run.size, self.is_exact)
        return (axes[0], found) if found is not None and found.are_apart else None

    def _interleaving(self, call: Call) -> tuple[Call, Mistake] | None:
        """The call to blame, if this one is given its samples apart and mistakes their order."""
        apart = {i: entry for i in range(len(call.inputs)) if (entry := self._apart(call, i))}
        in_turn = [call.inputs[i] for i, (_, found) in apart.items() if found.are_in_turn]
        if call.name in VIEWS:
            if 0 not in apart or not self._scrambles(call, *apart[0]):
                return None
            suggestion = "move axes with permute or transpose, and reshape only axes that lie side by side"
            return _tiling(in_turn) or (call, Mistake(f"{call.name}() interleaves the samples", suggestion))
        if in_turn and (call.name == ATTENTION or any(found.are_in_blocks for _, found in apart.values())):
            return _tiling(in_turn) or (call, _OUT_OF_STEP)
        if call.name in _PICKING and len(apart) == len(call.inputs) > 1 and apart[0][0].per_sample > 1:
            return call, _FLAT_INDEX
        return None

    def _scrambles(self, view: Call, before: BatchAxis, found: Owners) -> bool:
        """Whether the result has a batch axis, and the samples do not lie along it. Groups of samples have none."""
        after = only_batch_axis(self.study, view, view.outputs[0])
        if after is None:
            return False
        needed = ahead(view.inputs[0], before.dim) * (before.per_sample if found.are_in_turn else 1)
        return ahead(view.outputs[0], after.dim) != needed and (after.per_sample == 1 or needed > 1)


def makers(value: Value) -> list[Call]:
    """Return the call that made a tensor, and those that wrote into it."""
    writers = [user for user in value.users if user.name == "__setitem__" and user.inputs[0] is value]
    return [*filter(None, [value.source]), *writers]


def _tiling(values: list[Value]) -> tuple[Call, Mistake] | None:
    """The `repeat` that made one of these, with only steps on that one tensor since."""
    for value in values:
        source = value.source
        while source is not None and source.name not in TILING and source.inputs:
            source = next((v.source for v in source.inputs if v.source and v.shape[:1] == value.shape[:1]), None)
        if source is not None and source.name in TILING:
            return source, _TILED._replace(edits=[Edit(source, functools.partial(_interleaved, source))])
    return None


def _interleaved(call: Call, written: Written) -> Written:
    x, result = call.inputs[0], call.outputs[0]
    if x.rank != result.rank or x.shape[1:] != result.shape[1:]:
        raise LookupError("it repeats other axes too")
    return written.operand(0, "input").then(f".repeat_interleave({written.operand(1)}, dim=0)")
