"""Run a loader's batches as it really makes them: with each draw of its collate function, and in a fixed order."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import torch

from ...contract.records import Case, Trace
from ...core import contents, ops, tree
from ...core.shortcuts import Declined
from ...inputs.loader.data import Data
from ...inputs.loader.samples import LoaderRaised
from ...isolate import draws
from ..entries import Entry, Unknown
from ..ledger import Known, label
from ..runner import Runner
from .samples import loaders_failure
from .strategy import Strategy

_MOST_CLASSES = 64  # a field with more distinct values holds no labels that code would select by
_NOT_ALL_RUN = (
    "a selection could be empty in one of the loader's batches, and they are too many to try here; "
    "fxguard dry-run goes through them"
)


def run_own_batches(runner: Runner, known: Known) -> Iterator[Entry]:
    data = known.data
    if data is None or runner.program.is_meta or known.batches.replicas > 1:
        yield Declined("there is no loader, or no run gets one of its batches whole")
        return
    for size in sorted({known.sizes.last, known.sizes.first}, reverse=True):
        if runner.can_run(Case(size)):
            yield from _with_each_draw(runner, known, data, size)
    if not data.order.is_free and _selects(runner.reference):
        yield from _in_their_order(runner, known, data)


def _with_each_draw(runner: Runner, known: Known, data: Data, size: int) -> Iterator[Entry]:
    """Collate the same samples with other random numbers, and run each batch that has new shapes."""
    samples, policy = data.ordinary(size), runner.policy
    streams: frozenset[draws.Stream] = frozenset()
    with contextlib.suppress(LoaderRaised):  # the strategy of samples reports that
        streams = data.samples.streams_used(samples)
    if not streams:
        return
    extreme = (seed for stream in draws.Stream if stream in streams for seed in draws.extreme_seeds(stream))
    forms, spent = {_form(data.samples.batch(samples))}, 0
    for seed in dict.fromkeys((*range(1, policy.collate_draws + 1), *extreme)):
        case = Case(size, seed=seed, samples=samples, note="the collate function's random numbers decide it")
        try:
            batch = data.samples.batch(samples, seed)
        except LoaderRaised as error:
            yield loaders_failure(runner, case, known.at([size]), error)
            return
        spent += _bytes(batch)
        if spent > policy.collated_bytes:
            return
        if _form(batch) not in forms and len(forms) <= policy.most_seeds:
            forms.add(_form(batch))
            cover = runner.run(case)
            if cover.symptom and label(cover) != label(runner.run(Case(size))):
                yield cover.failing_at(known.at([size]))


def _in_their_order(runner: Runner, known: Known, data: Data) -> Iterator[Entry]:
    """Run each batch while that is cheap, and after that those whose labels are in some way new."""
    policy, labels = runner.policy, _Labels()
    cost, spent, reported = 0.0, 0, {label(cover) for cover in known.covers if cover.failing}
    for position, indices in enumerate(data.order.batches):
        if spent > policy.collated_bytes or position >= policy.collated_batches:
            if _needs_rows(runner.reference):
                yield Unknown(known.points, _NOT_ALL_RUN)
            return
        note = f"batch {position + 1:,} of the loader shows it"
        case = Case(len(indices), samples=tuple(indices), note=note)
        if case.size not in known.sizes or not runner.can_run(Case(case.size)):
            continue
        with contextlib.suppress(LoaderRaised):
            batch = data.samples.batch(indices)
            spent += _bytes(batch)
            if labels.are_new(batch) or cost < policy.own_batches_cost:
                cover = runner.trial(case)
                cost += cover.trace.cost
                if cover.symptom and label(cover) not in reported:
                    reported.add(label(cover))
                    yield runner.run(case).failing_at(known.at([case.size]))


class _Labels:
    """Notes of each value in a field of labels whether a batch has lacked it, had it once, or had nothing else."""

    def __init__(self) -> None:
        self._values: dict[tree.Path, set[Any]] = {}
        self._met: set[Hashable] = set()

    def are_new(self, batch: Any) -> bool:
        before = len(self._met)
        for path, tensor in _dense(batch):
            if tensor.is_complex() or (tensor.is_floating_point() and not torch.equal(tensor, tensor.round())):
                continue
            values, counts = tensor.unique(return_counts=True)
            rows = Counter(dict(zip(values[:_MOST_CLASSES].tolist(), counts.tolist(), strict=False)))
            known = self._values.setdefault(path, set())
            known.update(itertools.islice(rows, max(_MOST_CLASSES - len(known), 0)))
            self._met.update((path, value, min(rows[value], 2), rows[value] == tensor.numel()) for value in known)
        return len(self._met) > before


def _selects(trace: Trace) -> bool:
    has_masks = any(value.dtype == torch.bool for call in trace.calls for value in call.outputs)
    return has_masks or any(call.selects for call in trace.reads)


def _needs_rows(trace: Trace) -> bool:
    """Whether selected rows are averaged or ranked, and no test of Python's may be guarding that."""
    takers = [call for call in trace.calls if any(value.selected for value in call.inputs)]
    is_needed = any(call.name in ops.SUMMARIES or call.name.endswith(("_loss", "entropy")) for call in takers)
    return is_needed and not any(read.name in ops.QUESTIONS for read in trace.reads)


def _dense(batch: Any) -> list[tuple[tree.Path, torch.Tensor]]:
    tensors = contents.results(batch).items()
    return [(path, tensor) for path, tensor in tensors if tensor.layout == torch.strided and not tensor.is_nested]


def _form(batch: Any) -> Hashable:
    return tuple((path, tensor.shape, tensor.dtype) for path, tensor in _dense(batch))


def _bytes(batch: Any) -> int:
    return sum(tensor.nbytes for _, tensor in _dense(batch))


STRATEGY = Strategy("the loader's own batches", run_own_batches)
