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


class _Omission(NamedTuple):
    """Something that was not checked."""

    words: str
    short: str = ""  # for one that most checks have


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
    job, modes = diagnosis.job, _modes(diagnosis)
    setting = [f"in {' and '.join(map(_mode, modes))} mode on {job.placement.device}", *_company(job, modes)]
    if job.space and regions:
        shown = _grounds_of_points(diagnosis, job.space, regions)
    counts = f"{len(shown.run):,} run, {len(shown.proven):,} proven from shapes, {len(shown.inferred):,} inferred"
    if shown.undecided:
        counts += f", {len(shown.undecided):,} undecided"
    left_out = "; ".join(omission.words for omission in _omissions(diagnosis))
    return (
        f"Checked {_sizes(job, regions)} {', '.join(setting)}, with {_inputs(job.example)}. {_reading(job.data)}"
        f"{'Points' if regions else 'Sizes'}: {counts}. Not checked: {left_out}."
    )


def in_short(diagnosis: Diagnosis, regions: Regions | None) -> str:
    """Return the scope for the short text. It has no counts and no shapes, and a word or two for each usual limit."""
    job, modes = diagnosis.job, _modes(diagnosis)
    setting = [_sizes(job, regions).rstrip(","), " and ".join("train" if training else "eval" for training in modes)]
    if job.placement.device.type != "cpu":
        setting.append(f"on {job.placement.device}")
    elif job.target == "cuda":
        setting.append("on cpu with CUDA's limits predicted")
    omissions = _omissions(diagnosis)
    usual = ", ".join(dict.fromkeys(omission.short for omission in omissions if omission.short))
    special = [omission.words for omission in omissions if not omission.short]
    return f"Checked {', '.join([*setting, *_company(job, modes)])}. Not checked: {'; '.join([usual, *special])}."


def _modes(diagnosis: Diagnosis) -> list[bool]:
    return [swept.training for swept in diagnosis.rounds[0].sweeps] if diagnosis.rounds else list(diagnosis.job.modes)


def _sizes(job: Job, regions: Regions | None) -> str:
    sizes = f"batch {job.batches.requested}"
    if job.space and regions:
        sizes += "".join(f" by {axis.name} {axis.sizes}" for axis in job.space.grid.axes[1:])
        if regions.checked.points != job.space.grid.everything:
            sizes += ", at the lengths that the loader gives each batch size,"
    return sizes


def _company(job: Job, modes: list[bool]) -> Iterator[str]:
    """Yield what the model was run with: replicas, other ranks and a step."""
    if job.replicas > 1:
        yield f"over {job.replicas} replicas"
    if world.shown_size():
        yield f"as one of {world.shown_size()} ranks that all do alike"
    if job.stepper is not None:
        yield f"through {' and '.join(dict.fromkeys(map(job.stepper.step.describe, modes)))}"


def _omissions(diagnosis: Diagnosis) -> list[_Omission]:
    found = [*_left_out(diagnosis.job, _modes(diagnosis))]
    found += [_Omission(entry) for round_ in diagnosis.rounds for entry in round_.unchecked]
    if _tried_other_seeds(diagnosis):
        found.append(_Omission("paths that only rare random numbers take", "rare random paths"))
    return list(dict.fromkeys(found))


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


def _left_out(job: Job, modes: list[bool]) -> Iterator[_Omission]:
    is_meta = job.program(training=False).is_meta
    if job.stepper is not None:
        yield from map(_Omission, job.stepper.step.left_out(job.model))
    elif lightning.modes_with_a_step(job.model, job.modes):
        yield _Omission(_ONLY_FORWARD)
    else:
        yield _Omission("a loss outside the model", "a loss")
    if job.data is None:
        yield _Omission("lengths outside the grid" if job.space else "other input lengths", "other data")
        yield _Omission("data unlike the example's", "other data")
    else:
        yield _Omission("the other samples, and other mixes of samples", "each mix of samples")
    if job.space:
        yield _Omission("leaks, state and other data at lengths other than the example's", "leaks at other lengths")
    if job.space and job.target == "cuda":
        yield _Omission("the limits of CUDA at inferred points, other than those that the example's lengths meet")
    if job.batches.replicas > 1 or is_meta:
        yield _Omission("state that one step leaves for the next", "state between steps")
    yield _Omission("what the optimizer's updates lead to", "updates" if job.stepper else "a loss")
    yield from (_Omission(f"{_mode(mode)} mode", f"{_mode(mode)} mode") for mode in (True, False) if mode not in modes)
    if is_meta:
        yield _Omission("values, since the model is on the meta device")
    if job.target != "cuda":
        yield _Omission("the limits of CUDA", "CUDA")
    applied = {UnknownFailure.code, *(rule.code for rule in job.rules)}
    if ignored := [rule.code for rule in registry.installed() if rule.code not in applied]:
        chosen = [rule.code for rule in job.rules if rule.code != UnknownFailure.code]
        is_a_selection = 0 < len(chosen) < len(ignored)
        short = f"rules other than {' and '.join(chosen)}" if is_a_selection else ""
        yield _Omission(f"what only {', '.join(ignored)} would find", short)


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
