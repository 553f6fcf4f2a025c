"""Find the sizes at which equal samples get different outputs, though in a small batch they get the same.

That shows a leak where shapes cannot point to one: in a piece of the batch, or in how the pieces are joined.
"""

from __future__ import annotations

import random
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from fxguard.rules import Call, Case, Evidence, Fault, Listener, Role, Run, SizeSet, Study, ops, tree, union
from fxguard.rules.axes import cut_axis
from fxguard.rules.shapes import splits_rows

from .no_batch_effects import NoBatchEffects

_SMALL = (0, Case.STRANGER, Case.STRANGER, 0)
_TOLERANCE = 0.05  # relative. Pieces of two lengths may take kernels that round differently.
_MOST_LENGTHS = 3  # of a run, counted in calls, that are tried before anything is suspected
_OVER_AN_AXIS = frozenset({
    "mean", "sum", "std", "var", "std_mean", "var_mean", "max", "min", "amax", "amin", "median", "logsumexp", "cumsum",
    "sort", "argsort", "roll", "flip",
})  # fmt: skip
_PAIRING = frozenset({"mm", "matmul", "__matmul__", "einsum", "cdist"})
_MESSAGE = "A sample's output depends on its row, though it does not in a small batch,"
_SUGGESTION = "treat each piece as the whole batch is treated, take every row, and join the pieces in their order"


def unequal_outputs(study: Study) -> Iterator[Fault]:
    runs = [run for run in study.runs if not run.failure and run.case == Case(run.size)]
    larger = sorted((run for run in runs if run.sizes.above(len(_SMALL))), key=lambda run: run.sizes.first)
    suspects = _suspects(study, runs, larger)
    if not suspects or not study.inputs.regular:
        return
    comparison = _Comparison(study)
    if not comparison.axes or not any(comparison.shows_leak(run) for run in suspects):
        return
    for run in larger:
        comparison.shows_leak(run)
    first = next(run for _, run in sorted(comparison.leaks.items()) if run is not None)
    sizes = comparison.sizes() - union(failure.sizes for failure in study.failures)
    evidence = Evidence.INFERRED if sizes - SizeSet(comparison.leaks) else Evidence.REPRODUCED
    call = _first_new_call(study, first, comparison.small)
    yield Fault.at(call, sizes, _MESSAGE, suggestion=_SUGGESTION, evidence=evidence, run=None, detail="")


def _suspects(study: Study, runs: list[Run], larger: list[Run]) -> list[Run]:
    """A few of the larger runs, where the model cuts its batch into pieces or has several paths."""
    paths = {_sites(run): run for run in runs if run.size > 1 and run.trace.calls}
    if not any(_cuts(study, run) for run in paths.values()):
        smallest = min((run for run in runs if run.size > 1), key=lambda run: run.size, default=None)
        usual = {_sites(run) for run in runs if smallest and run.size == smallest.size}
        larger = [run for run in larger if run.trace.calls and _sites(run) not in usual]
    by_length = {len(run.trace.calls): run for run in reversed(larger)}
    lengths = sorted(by_length, key=lambda length: by_length[length].sizes.first)[:_MOST_LENGTHS]
    return [*(by_length[length] for length in lengths), *larger[-1:]]


def _sites(run: Run) -> frozenset[object]:
    return frozenset(call.site for call in run.trace.calls if not call.by_repair)


def _cuts(study: Study, run: Run) -> Call | None:
    """The first call that cuts the batch axis."""
    for call in run.calls:
        axis = None if call.occurrence or call.by_repair else cut_axis(call)
        if axis is not None and axis < call.inputs[0].rank and study.varying(call, call.inputs[0])[axis]:
            return call
    return None


def _first_new_call(study: Study, run: Run, small: Run) -> Call:
    usual = _sites(small)
    new = (call for call in run.calls if call.site not in usual)
    return _cuts(study, run) or next(new, run.calls[-1])


class _Outputs(Listener):
    def __init__(self) -> None:
        self.tensors: dict[tree.Path, Tensor] = {}

    def returned(self, results: Mapping[tree.Path, Tensor]) -> None:
        for path, tensor in results.items():
            if tensor.is_floating_point() and tensor.layout == torch.strided and not tensor.is_nested:
                self.tensors[path] = tensor.detach().to("cpu", torch.float32).nan_to_num().asinh()


class _Comparison:
    """Runs batches of two samples, each repeated in no regular order."""

    def __init__(self, study: Study) -> None:
        self.study, self.budget = study, float(study.policy.rule_cases_cost)
        self.leaks: dict[int, Run | None] = {}  # each size that was tried, with its run if that shows one
        small, outputs = self._listen(_SMALL)
        self.small = small or study.example
        #: The axes of the outputs along which equal samples are equal in the small batch.
        self.axes = [
            (path, axis)
            for path, tensor in outputs.items()
            for axis, length in enumerate(tensor.shape)
            if length == len(_SMALL) and _are_alike(tensor, axis, _SMALL)
        ]
        self.small_shapes = {path: tensor.shape for path, tensor in outputs.items()}

    def shows_leak(self, run: Run) -> bool:
        witness = self.study.witness(run) if self.budget > 0 else None
        if witness is None:
            self.study.unchecked.append("whether samples leak into each other at sizes that are too large to run")
            return False
        if witness.size not in self.leaks and witness.size > len(_SMALL):
            self.leaks[witness.size] = self._leaking_run(witness.size)
        return self.leaks.get(witness.size) is not None

    def sizes(self) -> SizeSet:
        """A size that was tried speaks for those up to the next."""
        tried = sorted(self.leaks)
        ends = [*tried[1:], self.study.sizes.last + 1]
        spans = [range(size, end) for size, end in zip(tried, ends, strict=True) if self.leaks[size]]
        return union(self.study.sizes & span for span in spans)

    def _leaking_run(self, size: int) -> Run | None:
        rows = _SMALL + tuple(random.Random(0).choices(_SMALL, k=size - len(_SMALL)))
        run, outputs = self._listen(rows)
        if run is None:
            return None
        for path, axis in self.axes:
            tensor = outputs.get(path)
            if tensor is None or tensor.dim() != len(self.small_shapes[path]) or tensor.shape[axis] != size:
                continue
            if not _are_alike(tensor, axis, rows) and not _means_to_mix(self.study, run, path):
                return run
        return None

    def _listen(self, rows: tuple[int, ...]) -> tuple[Run | None, dict[tree.Path, Tensor]]:
        outputs = _Outputs()
        run = self.study.listen(Case(len(rows), rows, NoBatchEffects), outputs)
        if run is None or run.raised:
            return None, {}
        self.budget -= run.trace.cost
        return run, outputs.tensors


def _are_alike(tensor: Tensor, axis: int, rows: tuple[int, ...]) -> bool:
    """Whether each slice is like that of the first sample with the same number."""
    slices = tensor.movedim(axis, 0).reshape(len(rows), tensor.numel() // len(rows))
    expected = slices[[rows.index(row) for row in rows]]
    return bool(((slices - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1).max()).all())


def _means_to_mix(study: Study, run: Run, path: tree.Path) -> bool:
    """Whether the output comes from a draw, or from a statistic or a table of pairs over a piece of the batch."""
    source = dict(run.outputs())[path].source
    if source is None or any(other.trace.drew_in_python for other in study.runs):
        return True
    writers = [call for call in source.outputs[0].users if call.name == "__setitem__"]
    calls = run.reached_from([source, *writers], backwards=True)
    return any(_mixes(call) or _sums_up_groups(study, call) for call in calls)


def _sums_up_groups(study: Study, call: Call) -> bool:
    view = call.inputs[0].source if call.name in _OVER_AN_AXIS and call.inputs else None
    return view is not None and splits_rows(study, view) and view.outputs[0].rank > view.inputs[0].rank


def _mixes(call: Call) -> bool:
    if call.selects or ops.draws(call.name):
        return True
    if call.name in _PAIRING:
        return all(value.rank == 2 and value.role in (Role.INPUT, Role.RESULT) for value in call.inputs)
    if call.name not in _OVER_AN_AXIS or not call.inputs:
        return False
    dim = call.argument(1, "dim")
    axes = dim if isinstance(dim, (tuple, list)) else [dim]
    return call.name == "roll" or any(axis in (None, 0, -call.inputs[0].rank) for axis in axes)
