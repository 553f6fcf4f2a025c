from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from fxguard.rules import Call, Case, Evidence, Fault, Kind, Rule, Run, SizeSet, Study, tree, union

from .equal_rows import unequal_outputs
from .no_batch_effects import NoBatchEffects
from .origins import MixingOrigins
from .owners import Profiles
from .row_keeping import keeps_samples_apart
from .sorting import may_sort
from .suspects import Mistake, may_interleave, mistakes
from .trail import Trail, sample_outputs

_USUAL_SIZE = 3  # the least at which a sample has mates on both sides
_MOST_ROWS = 8  # of the example, that are tried in a model that may sort
_LARGEST_FIT, _MOST_FITS = 32, 8  # the sizes that are tried for a mistake that does no harm there
_UNCHECKED = "whether samples leak into each other"


class Leak(Rule):
    """Samples leak into each other: one sample's output depends on its batch-mates, or on its row.

    Nothing is raised, and training gives a worse model. It is an error where a call treats the batch axis as another
    kind of axis, and that reaches an output with a row for each sample:

    - a softmax, attention, a recurrence, a convolution or a pooling along it, as after a forgotten `batch_first`;
    - a table of positions that is indexed by the row;
    - a `view` where a `permute` was meant, or a mask tiled with `repeat` where `repeat_interleave` was meant;
    - an index into a flattened batch that lacks each sample's offset, or has the wrong stride;
    - a `matmul` that broadcasts over the batch, or an `expand` that fits only where the batch equals another length;
    - rows that are sorted and never put back, unless their order is returned too;
    - any other call that mixes samples, and is not shown to mean that.

    These show it: a statistic over the batch or over groups of samples, a table of pairs, a shift or a shuffle of whole
    rows, and a random draw. A kernel of your own is taken to mean what it does. A running sum or a `normalize` along
    the batch is a warning. So is attention or a recurrence along it in a model that returns no row for each sample. A
    model that takes time first looks like one that forgot `batch_first`, so the report says if another `batch_dim`
    makes the model healthy.

    Three forwards with other batch-mates, and with dropout and batch statistics off, show whether samples mix. They are
    left out only if each call is of a kind that cannot mix its rows. Where a model cuts its batch into pieces, or has
    another path for large batches, it is also an error if equal samples get equal outputs in a small batch and not in a
    larger one.

    Not repaired, since the weights may have been trained with the leak.
    """

    code = "FXG308"
    name = "leak"

    def find(self, study: Study) -> Iterator[Fault]:
        _run_a_second_size(study)
        if _runs_at_one_size(study):
            study.unchecked.append(f"{_UNCHECKED}, since the model runs at one size alone")
        faults = list(_by_other_mates(study))
        yield from faults
        if all(fault.warning for fault in faults):
            yield from unequal_outputs(study)


def _run_a_second_size(study: Study) -> None:
    """Add a run that shows which axes hold the samples, if one size alone was asked for and no proof shows that."""
    size = study.example.size
    if size == 1 or any(run.size != size or any(sample_outputs(study, run)) for run in study.runs):
        return
    for other in (3 if size == 2 else 2, 1):
        study.runs.append(study.run(Case(other)))
        if not study.runs[-1].raised:
            return


def _runs_at_one_size(study: Study) -> bool:
    """Then nothing tells which axes hold the samples."""
    working = union(run.sizes | [run.size] for run in study.runs if not run.raised)
    if len(working) != 1 or working.first == 1:
        return False
    return any(run.raised and run.size not in (1, working.first) for run in study.runs) or _fails_nearby(study)


def _fails_nearby(study: Study) -> bool:
    """An epoch may have just two sizes, and most models that fail on one row take any other number."""
    one_row_fails = any(run.raised and run.size == 1 for run in study.runs)
    return one_row_fails and study.run(Case(3 if study.example.size == 2 else 2)).raised


def _by_other_mates(study: Study) -> Iterator[Fault]:
    examined: set[Any] = set()
    for run in _paths(study):
        sites = {call.site for call in run.calls}
        if not sites <= examined and not keeps_samples_apart(study, run):
            yield from _examine(study, run, sites)
        examined |= sites


def _paths(study: Study) -> Iterator[Run]:
    """A run of several rows for each path through the code."""
    seen = set()
    for run in study.runs:
        if run.size > 1 and not run.raised and run.case == Case(run.size):
            sites = frozenset(call.site for call in run.trace.calls)
            if sites not in seen:
                seen.add(sites)
                yield run


def _examine(study: Study, run: Run, sites: set[Any]) -> Iterator[Fault]:
    obstacle = _obstacle(study, run)
    pairs = [] if obstacle else _pairs_of_rows(study)
    for a, b in pairs:
        try:
            trail = _telling_trail(study, run, sites, a, b)
        except _CannotRun as error:
            obstacle = str(error)
            break
        found = trail.known_mistakes()
        if not found and (trail.mixed_outputs() or trail.moved_outputs()):
            found = MixingOrigins(trail).mistakes()
            found = {} if trail.is_broken and (a, b) != pairs[-1] else found  # the next pair may show the very line
        for call, mistake in found.items():
            fault = _fault(study, call, mistake, Evidence.REPRODUCED)
            yield replace(fault, sizes=_sizes_that_mix(study, fault.sizes, trail)) if mistake.may_fit else fault
        if found or not (trail.is_broken or trail.is_blind()):
            return
        obstacle = "shapes on the way depend on the data" if trail.is_broken else "the example's rows are alike"
    by_shapes = mistakes(study, run)
    if pairs or by_shapes or any(may_interleave(study, call) for call in run.calls):
        study.unchecked.append(f"{_UNCHECKED}, since {obstacle}")
    for call, mistake in by_shapes.items():
        if mistake.is_never_meant:
            yield _fault(study, call, mistake._replace(warning=True), Evidence.PREDICTED)
            return


def _obstacle(study: Study, run: Run) -> str:
    """Why no runs could show a leak, if that is so."""
    if not any(sample_outputs(study, run)):
        works_elsewhere = any(other.size != run.size and not other.raised for other in study.runs)
        return "no output tensor has a row for each sample" if works_elsewhere else "the model runs at one size alone"
    return "" if study.inputs.regular else "the example's rows cannot be rearranged"


class _CannotRun(Exception):
    """Says why the three runs cannot be made."""


def _telling_trail(study: Study, run: Run, sites: set[Any], a: int, b: int) -> Trail:
    """Compare the outputs of batches of these two rows, and only if those differ, every tensor on the way.

    A sort leaves (a, b, b) as it is or (b, a, a), so a model that may sort gets both. Two rows may tie, or always come
    in the example's order, so if it is cheap it also gets each row with its neighbour.
    """
    size = _size_to_try(study, run, sites)
    pairs = [(a, b)]
    if may_sort(study, run):
        is_cheap = study.example.trace.cost <= study.policy.sorting_cost and b != Case.STRANGER
        rows = range(min(study.inputs.size, _MOST_ROWS) if is_cheap else 0)
        neighbours = [pair for one, other in itertools.pairwise(rows) for pair in ((one, other), (other, one))]
        pairs = list(dict.fromkeys([(a, b), (b, a), *neighbours]))
    trails = []
    for first, other in pairs:
        trails.append(_trail(study, size, first, other, of_outputs_alone=True))
        if trails[-1].mixed_outputs() or trails[-1].moved_outputs():
            whole = _trail(study, size, first, other, of_outputs_alone=False)
            if whole.mixed_outputs() or not whole.has_moved_inputs():
                return whole
    return trails[0]


def _size_to_try(study: Study, run: Run, sites: set[Any]) -> int:
    """A small size on the run's path. All rows of NaN look alike, and a wrong stride is right at an input's length."""
    small = [size for size in (_USUAL_SIZE, study.inputs.size, 2) if size > 1 and _takes_path(study, size, sites)]
    if small:
        return min(small, key=lambda size: (_is_not_finite(study, size), size in _strides(study)))
    witness = study.witness(run)
    if witness is None:
        raise _CannotRun("the sizes at which they might are too large to run")
    return witness.size


def _strides(study: Study) -> set[int]:
    """The lengths that follow an input's batch axis."""
    tensors = [(tree.at(study.inputs.inputs, path), axis) for path, axis in study.inputs.axes.items()]
    return {tensor.shape[axis + 1] for tensor, axis in tensors if not tensor.is_nested and axis + 1 < tensor.dim()}


def _trail(study: Study, size: int, a: int, b: int, of_outputs_alone: bool) -> Trail:
    runs, profiles = [], []
    for rows in ((a,) + (b,) * (size - 1), (a,) * size, (b,) * size):
        profiles.append(Profiles(of_outputs_alone))
        run = study.listen(Case(size, rows, NoBatchEffects), profiles[-1])
        if run is None:
            raise _CannotRun("the model has no values on the meta device")
        if run.raised:
            raise _CannotRun("the model raises on repeated rows")
        runs.append(run)
    return Trail(study, runs, profiles)


def _sizes_that_mix(study: Study, sizes: SizeSet, shown: Trail) -> SizeSet:
    """Try the sizes that equal some length, since a mistake may do no harm at such a size, or only there."""
    lengths = {length for call in shown.run.calls for value in call.inputs for length in value.shape}
    a, b, *_ = shown.run.case.rows or ()
    small = sizes.up_to(_LARGEST_FIT) - [shown.run.size]
    mixing, fitting = [shown.run.size], list[int]()
    for size in sorted(small, key=lambda size: size not in lengths)[:_MOST_FITS]:
        with contextlib.suppress(_CannotRun):
            trail = _trail(study, size, a, b, of_outputs_alone=True)
            (mixing if trail.mixed_outputs() or trail.is_broken else fitting).append(size)
    return sizes & mixing if len(fitting) > len(mixing) else sizes - fitting


def _takes_path(study: Study, size: int, sites: set[Any]) -> bool:
    for run in study.runs:
        if (size == run.size or size in run.sizes) and run.case == Case(run.size):
            return not run.raised and sites <= {call.site for call in run.trace.calls}
    return False


def _is_not_finite(study: Study, size: int) -> bool:
    return any(failure.kind is Kind.NON_FINITE and size in failure.sizes for failure in study.failures)


def _pairs_of_rows(study: Study) -> list[tuple[int, int]]:
    """The first row with the one that differs from it in the most inputs, and then with a perturbed row.

    That one has the first row's labels and masks, so it takes the same path through code that selects by them.
    """
    example = study.inputs
    batched = [(tree.at(example.inputs, path), axis) for path, axis in example.axes.items()]

    def differences(row: int) -> int:
        dense = [(t, axis) for t, axis in batched if t.layout == torch.strided and not t.is_meta and not t.is_nested]
        return sum(not torch.equal(t.select(axis, 0), t.select(axis, row)) for t, axis in dense)

    other = max(range(1, example.size), key=differences, default=0)
    with_perturbed = (0, Case.STRANGER)
    return [(0, other), with_perturbed] if other and (differences(other) or example.lists) else [with_perturbed]


def _fault(study: Study, call: Call, mistake: Mistake, evidence: Evidence) -> Fault:
    on_the_path = [run for run in study.runs if not run.raised and _makes(run, call)]
    sizes = union(run.sizes for run in on_the_path).above(1)
    return Fault.at(
        call,
        sizes,
        mistake.message,
        suggestion=mistake.suggestion,
        edits=mistake.edits,
        warning=mistake.warning,
        evidence=evidence,
        run=None,
    )


def _makes(run: Run, call: Call) -> bool:
    is_forgotten = not run.trace.calls  # a run that works may be kept without its calls
    return is_forgotten or any(other.site == call.site for other in run.trace.calls)
