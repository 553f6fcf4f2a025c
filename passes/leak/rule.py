from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fxguard.rules import Call, Case, Evidence, Fault, Kind, Rule, Run, Study, tree, union

from .equal_rows import unequal_outputs
from .no_batch_effects import NoBatchEffects
from .owners import Profiles
from .suspects import Mistake, may_interleave, mistakes
from .trail import Trail, sample_outputs

_USUAL_SIZE = 3  # the least at which a sample has mates on both sides
_UNCHECKED = "whether samples leak into each other"


class Leak(Rule):
    """Samples leak into each other: one sample's output depends on its batch-mates, or on its row.

    Nothing is raised, and training gives a worse model. It is an error where a call treats the batch axis as another
    kind of axis, and that reaches an output with a row for each sample:

    - a softmax, attention, a recurrence, a convolution or a pooling along it, as after a forgotten `batch_first`;
    - a table of positions that is indexed by the row;
    - a `view` where a `permute` was meant, a mask tiled with `repeat` where `repeat_interleave` was meant, or an index
      into a flattened batch that lacks each sample's offset.

    A statistic over the batch, a table of pairs, a permutation of whole rows and a random draw are no error. A running
    sum or a `normalize` along the batch is a warning. So is attention or a recurrence along it in a model that returns
    no row for each sample. A model that takes time first looks like one that forgot `batch_first`, unless it is checked
    with `batch_dim`.

    Shapes point to the calls. Three forwards with other batch-mates, and with dropout and batch statistics off, then
    show whether they mix. Where a model cuts its batch into pieces, or has another path for large batches, it is also
    an error if equal samples get equal outputs in a small batch and not in a larger one.

    Not repaired, since the weights may have been trained with the leak.
    """

    code = "FXG308"
    name = "leak"

    def find(self, study: Study) -> Iterator[Fault]:
        if _runs_at_one_size(study):
            study.unchecked.append(f"{_UNCHECKED}, since the model runs at one size alone")
        faults = list(_by_suspects(study))
        yield from faults
        if all(fault.warning for fault in faults):
            yield from unequal_outputs(study)


def _runs_at_one_size(study: Study) -> bool:
    """Then nothing tells which axes hold the samples."""
    working = union(run.sizes | [run.size] for run in study.runs if not run.raised)
    return len(working) == 1 and working.first > 1 and any(run.raised for run in study.runs)


def _by_suspects(study: Study) -> Iterator[Fault]:
    examined: set[Any] = set()
    for run in _paths(study):
        by_shapes = mistakes(study, run)
        suspects = [*by_shapes, *(call for call in run.calls if may_interleave(study, call))]
        sites = {call.site for call in suspects}
        if not sites <= examined:
            examined |= sites
            yield from _examine(study, run, sites, by_shapes)


def _paths(study: Study) -> Iterator[Run]:
    """A run of several rows for each path through the code."""
    seen = set()
    for run in study.runs:
        if run.size > 1 and not run.raised and run.case == Case(run.size):
            sites = frozenset(call.site for call in run.trace.calls)
            if sites not in seen:
                seen.add(sites)
                yield run


def _examine(study: Study, run: Run, sites: set[Any], by_shapes: dict[Call, Mistake]) -> Iterator[Fault]:
    obstacle = _obstacle(study, run)
    for a, b in () if obstacle else _pairs_of_rows(study):
        trail, obstacle = _trail(study, run, sites, a, b)
        if trail is None:
            break
        found = trail.first_mistakes()
        yield from (_fault(study, call, mistake, Evidence.REPRODUCED) for call, mistake in found.items())
        if found or not (trail.is_broken or trail.is_blind()):
            return
        obstacle = "shapes on the way depend on the data" if trail.is_broken else "the example's rows are alike"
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


def _trail(study: Study, run: Run, sites: set[Any], a: int, b: int) -> tuple[Trail | None, str]:
    """Make the three runs from these two rows, or say why they cannot be made."""
    small = [size for size in (_USUAL_SIZE, study.inputs.size, 2) if size > 1 and _takes_path(study, size, sites)]
    small.sort(key=lambda size: _is_not_finite(study, size))  # all rows of NaN look alike
    witness = None if small else study.witness(run)
    if not small and witness is None:
        return None, "the sizes at which they might are too large to run"
    size = witness.size if witness else small[0]
    profiles = [Profiles(), Profiles(), Profiles()]
    batches = ((a,) + (b,) * (size - 1), (a,) * size, (b,) * size)
    runs = [study.listen(Case(size, rows, NoBatchEffects), each) for rows, each in zip(batches, profiles, strict=True)]
    if runs[0] is None:
        return None, "the model has no values on the meta device"
    if any(other and other.raised for other in runs):
        return None, "the model raises on repeated rows"
    return Trail(study, runs[0], profiles), ""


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
