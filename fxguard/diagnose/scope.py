"""Say what a check has shown, by what means, and what it has not looked at."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from ..contract.cover import Basis
from ..contract.faults import UnknownFailure
from ..contract.points import union_of
from ..core import tree
from ..core.formula import symbol
from ..inputs.axis_layout import AxisSpan
from ..inputs.example import Example
from ..inputs.loader.data import Data
from ..isolate import world
from ..report.model import Regions
from ..sizes import SizeSet, union
from ..steps import lightning
from ..sweep.result import Sweep
from . import registry
from .job import Job
from .rounds import Diagnosis
from .space import Space

_MOST_SHAPES = 6
_ONLY_FORWARD = "training_step and validation_step, with their loss: only forward ran, so pass a loader to run them"


class Grounds(NamedTuple):
    """The requested sizes, each under the weakest ground that it has in any mode or on any replica."""

    run: SizeSet
    proven: SizeSet
    inferred: SizeSet
    undecided: SizeSet


def grounds(diagnosis: Diagnosis, round_number: int, undecided: SizeSet) -> Grounds:
    """Sort the requested batch sizes by how they are known. The verdict is that of round `round_number`."""
    batches, decisive = diagnosis.job.batches, diagnosis.rounds[round_number].sweeps
    not_run = union(batches.local - swept.ran.sizes for swept in decisive)
    not_shown = union(batches.local - swept.ran.sizes - _proven(swept) for swept in decisive)
    by_pattern = union(swept.inferred.sizes for swept in (*diagnosis.rounds[0].sweeps, *diagnosis.rounds[-1].sweeps))
    inferred = batches.containing(not_shown | by_pattern) - undecided
    proven = batches.containing(not_run) - inferred - undecided
    return Grounds(batches.requested - proven - inferred - undecided, proven, inferred, undecided)


def _proven(swept: Sweep) -> SizeSet:
    """Return the sizes that shapes have proven. A run on fake tensors that a pattern extends still proves its own."""
    fake = [cover for cover in swept.covers if not cover.real]
    return union(cover.sizes if cover.basis is Basis.PROVEN else cover.sizes & [cover.size] for cover in fake)


def describe(diagnosis: Diagnosis, shown: Grounds, regions: Regions | None) -> str:
    """Return the report's scope: what was checked, how many sizes rest on each ground, and what was not checked."""
    job = diagnosis.job
    modes = [swept.training for swept in diagnosis.rounds[0].sweeps] if diagnosis.rounds else list(job.modes)
    setting = f"in {' and '.join(map(_mode, modes))} mode on {job.placement.device}"
    if job.replicas > 1:
        setting += f", over {job.replicas} replicas"
    if world.shown_size():
        setting += f", as one of {world.shown_size()} ranks that all do alike"
    if job.stepper is not None:
        setting += f", through {' and '.join(dict.fromkeys(map(job.stepper.step.describe, modes)))}"
    sizes = f"batch {job.batches.requested}"
    if job.space and regions:
        sizes += "".join(f" by {axis.name} {axis.sizes}" for axis in job.space.grid.axes[1:])
        if regions.checked.points != job.space.grid.everything:
            sizes += ", at the lengths that the loader gives each batch size,"
        shown = _grounds_of_points(diagnosis, job.space, regions)
    counts = f"{len(shown.run):,} run, {len(shown.proven):,} proven from shapes, {len(shown.inferred):,} inferred"
    if shown.undecided:
        counts += f", {len(shown.undecided):,} undecided"
    left_out = [*_left_out(job, modes), *(entry for round_ in diagnosis.rounds for entry in round_.unchecked)]
    if _tried_other_seeds(diagnosis):
        left_out.append("paths that only rare random numbers take")
    return (
        f"Checked {sizes} {setting}, with {_inputs(job.example)}. {_reading(job.data)}"
        f"{'Points' if regions else 'Sizes'}: {counts}. Not checked: {'; '.join(dict.fromkeys(left_out))}."
    )


def _tried_other_seeds(diagnosis: Diagnosis) -> bool:
    sweeps = [swept for round_ in diagnosis.rounds for swept in round_.sweeps]
    return any(cover.case.seed for swept in sweeps for cover in swept.covers)


def _grounds_of_points(diagnosis: Diagnosis, space: Space, regions: Regions) -> Grounds:
    grids = [grid for round_ in diagnosis.rounds[-1:] for grid in round_.grids]
    not_run = space.containing(union_of(grid.points - grid.ran for grid in grids)).numbers
    inferred, undecided = regions.inferred.points, regions.undecided.points
    shown = regions.checked.points - inferred - undecided
    return Grounds(shown - not_run, shown & not_run, inferred, undecided)


def _mode(training: bool) -> str:
    return "training" if training else "eval"


def _reading(data: Data | None) -> str:
    return f"Read {data.share_read}, and ran the most extreme. " if data else ""


def _left_out(job: Job, modes: list[bool]) -> Iterator[str]:
    if job.stepper is None:
        has_steps = bool(lightning.modes_with_a_step(job.model, job.modes))
        yield _ONLY_FORWARD if has_steps else "a loss outside the model"
    else:
        yield from job.stepper.step.left_out(job.model)
    if job.data is None:
        yield from ("lengths outside the grid" if job.space else "other input lengths", "data unlike the example's")
    else:
        yield "the other samples, and other mixes of samples"
    if job.space:
        yield "leaks, state and other data at lengths other than the example's"
    if job.space and job.target == "cuda":
        yield "the limits of CUDA at inferred points, other than those that the example's lengths meet"
    if job.batches.replicas > 1 or job.program(training=False).is_meta:
        yield "state that one step leaves for the next"
    yield "what the optimizer's updates lead to"
    yield from (f"{_mode(training)} mode" for training in (True, False) if training not in modes)
    if job.program(training=False).is_meta:
        yield "values, since the model is on the meta device"
    if job.target != "cuda":
        yield "the limits of CUDA"
    applied = {UnknownFailure.code, *(rule.code for rule in job.rules)}
    if ignored := [rule.code for rule in registry.installed() if rule.code not in applied]:
        yield f"what only {', '.join(ignored)} would find"


def _inputs(example: Example) -> str:
    """Return the example's shapes in words, with B for the batch."""
    shapes = ["a list of B samples"] * len(example.lists)
    for path, leaf in tree.leaves(example.inputs):
        if isinstance(leaf, torch.Tensor) and not any(path[: len(samples)] == samples for samples in example.lists):
            shapes.append(
                _shape(
                    leaf, example.axes.get(path), example.axis_layout.spans.get(path, {}) if example.axis_layout else {}
                )
            )
    if len(shapes) > _MOST_SHAPES:
        shapes[_MOST_SHAPES:] = [f"and {len(shapes) - _MOST_SHAPES} more"]
    if not shapes:
        return "inputs that hold no tensor"
    if example.regular:
        return f"inputs {', '.join(shapes)}"
    return f"inputs such as {', '.join(shapes)} at batch {example.size}"


def _shape(tensor: torch.Tensor, batch_axis: int | None, spans: Mapping[int, AxisSpan]) -> str:
    if tensor.is_nested:
        return "a nested tensor"
    lengths = ["B" if axis == batch_axis else str(length) for axis, length in enumerate(tensor.shape)]
    for dim, span in spans.items():
        lengths[dim] = str(span.at({span.axis: symbol(span.axis)}))
    return f"({lengths[0]},)" if len(lengths) == 1 else f"({', '.join(lengths)})"
