"""Follow each pass over a loader: count its samples and its batches' rows, and tell whether it was an evaluation."""

from __future__ import annotations

import functools
import sys
import weakref
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    default_collate,
)

from ...contract.loader import Coverage
from ...core import private, tree
from ...core.code import Owner
from ...core.contents import length_of
from ...core.location import Location
from ...inputs.loader.row_counts import RowCounts
from ...sizes import SizeSet
from ..inside import stack
from ..inside.model_checks import ModelChecks
from ..inside.switch import Switch
from ..inside.timeline import LoaderOrigin, Pass, Timeline
from . import findings, source
from .findings import ChosenRules
from .records import Evaluation, Moment

Function = Callable[..., Any]
_BATCHES_COUNTED = 8  # of each size and lane


@dataclass
class _OpenPass:
    record: Pass
    loader: DataLoader[Any]
    evaluation: Evaluation
    work_at_start: float
    shapes: Any = None  # of its first batch, behind the rows


class Evaluations:
    def __init__(self, timeline: Timeline, switch: Switch, checks: ModelChecks, rules: ChosenRules) -> None:
        self.timeline, self.switch, self.checks, self.rules = timeline, switch, checks, rules
        self.account = timeline.account.batching
        self._open: dict[str, _OpenPass] = {}  # by the name of the lane
        self._training: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        self._first_evaluation: weakref.WeakKeyDictionary[DataLoader[Any], Evaluation] = weakref.WeakKeyDictionary()
        self._rows: dict[str, RowCounts] = {}
        self._collates: dict[str, tuple[Location, Moment]] = {}

    def begin(self, record: Pass, loader: DataLoader[Any]) -> None:
        self.settle()
        frames = stack.users_frames(sys._getframe())
        loop = stack.users_line(sys._getframe()) or Location(sys.argv[0], 1)
        root, key = _root_of(loader.dataset), (record.lane.name, record.number)
        evaluation = Evaluation(key, self._now(), record.lane.built or loop, loop, (id(root), length_of(root) or 0))
        evaluation.is_shared = record.lane.is_shared
        _note_its_sampler(evaluation, loader)
        is_first = all(name != record.lane.name for name, _ in self.account.evaluations)
        if evaluation.is_shared and evaluation.samples and is_first:
            lines = stack.users_lines(sys._getframe())[:2]
            variables = ChainMap(*(scope for frame in frames for scope in (dict(frame.f_locals), frame.f_globals)))
            evaluation.cuts_repeats = source.cuts_to_the_count(lines, variables, evaluation.samples)
            evaluation.may_keep_ids_once = source.keeps_ids_once(lines)
        self._open[record.lane.name] = _OpenPass(record, loader, evaluation, self._work())
        if record.length == 0:
            self._report_no_batch(loader, evaluation.built)

    def read(self, record: Pass, samples: int, batch: Any) -> None:
        """Take note of a real batch, of so many samples."""
        name, each = record.lane.name, self._open.get(record.lane.name)
        if each is None or each.record is not record:
            return
        if not record.lane.trains and not each.evaluation.is_padded:
            shapes = [tensor.shape[1:] for tensor in tree.tensors(batch) if not tensor.is_nested]
            each.shapes = each.shapes or shapes
            each.evaluation.is_padded = shapes != each.shapes
        if each.loader.collate_fn is not default_collate and each.loader.batch_sampler is not None:
            counts = self._rows.setdefault(name, RowCounts())
            if not counts.batches[samples]:
                self._collates[name] = _definition(each.loader.collate_fn) or each.evaluation.built, self._now()
            if counts.batches[samples] < _BATCHES_COUNTED:
                counts.add(samples, batch)
                if counts.batches[samples] == 1:
                    self._report_rows(name)

    def before_computing(self, model: nn.Module) -> None:
        batch = self.timeline.step.batch
        each = self._open.get(batch.of.lane.name) if batch else None
        if each is None or each.record.trains or each.evaluation.norm_in_training:
            return
        if any(isinstance(layer, private.BatchNormBase) and layer.training for layer in model.modules()):
            each.evaluation.norm_in_training = stack.users_line(sys._getframe())

    def settle(self) -> None:
        """Put each pass that has given its last batch into the account."""
        for name, each in list(self._open.items()):
            record = each.record
            if record.trains:
                self._training.add(each.loader)
                if earlier := self._first_evaluation.pop(each.loader, None):
                    earlier.samples = None
            if record.is_whole and record.first_step is not None:
                del self._open[name]
                if not record.trains and (findings.EVALUATION in self.rules or findings.FIGURE in self.rules):
                    self._add(each)

    def _add(self, each: _OpenPass) -> None:
        record, evaluation, step = each.record, each.evaluation, self.timeline.step
        assert record.first_step is not None and record.latest is not None
        evaluation.given, evaluation.work = record.rows, self._work() - each.work_at_start
        evaluation.batch_size = record.usual_rows or -(-record.rows // (record.latest.position + 1))
        evaluation.steps = range(record.first_step, step.number + 1)
        if each.loader in self._training:
            evaluation.samples = None  # a loader that also trains is meant to drop its last batch
        self._first_evaluation.setdefault(each.loader, evaluation)
        if step.batch is None and not step.trains and self.checks.calls:
            evaluation.rows_after = self.checks.calls[-1].rows
        evaluation.has_other_cuts = record.latest.position > 0 and evaluation.batch_size > 1
        evaluation.obstacle = _obstacle(each.loader, evaluation.loop)
        kept = self.account.evaluations
        printed = {text.after for text in self.account.printed}
        for key in [key for key in kept if key[0] == record.lane.name and key not in printed][1:]:
            del kept[key]
        kept[evaluation.key] = evaluation

    def gathering(self, original: Function) -> Function:
        """Return a stand-in for accelerate's `gather_for_metrics`, which cuts the repeats."""

        @functools.wraps(original)
        def gather_for_metrics(*args: Any, **kwargs: Any) -> Any:
            for each in self._open.values():
                each.evaluation.cuts_repeats = True
            return original(*args, **kwargs)

        return gather_for_metrics

    def measuring(self, original: Function) -> Function:
        """Return a stand-in for `DataLoader.__len__`. A trainer that finds no batch there never begins the pass."""

        @functools.wraps(original)
        def length(loader: DataLoader[Any]) -> int:
            batches = original(loader)
            if not batches and self.switch.applies() and stack.owner_of(sys._getframe(1).f_code) is Owner.LIBRARY:
                with self.switch.off():
                    origin = self.timeline.origins.get(loader, LoaderOrigin())
                    self._report_no_batch(loader, origin.line or stack.users_line(sys._getframe()))
            return batches

        return length

    def _report_no_batch(self, loader: DataLoader[Any], line: Location | None) -> None:
        samples = length_of(loader.dataset)
        is_for_training = torch.is_grad_enabled() and isinstance(loader.sampler, RandomSampler)
        drops = getattr(loader.batch_sampler, "drop_last", False)
        if line and samples and drops and not is_for_training and findings.EVALUATION in self.rules:
            coverage = Coverage(samples, 0)
            fields = {"suggestion": coverage.suggestion, "severity": "error"}
            self.checks.report(findings.warning(findings.EVALUATION, line, coverage.message, self._now(), **fields))

    def _report_rows(self, name: str) -> None:
        line, moment = self._collates[name]
        for odd in self._rows[name].odd_batches():
            if findings.COLLATED_ROWS in self.rules:
                fields = {"sizes": SizeSet([odd.samples]), "suggestion": odd.suggestion}
                self.checks.report(findings.warning(findings.COLLATED_ROWS, line, odd.message, moment, **fields))

    def _now(self) -> Moment:
        return Moment(self.timeline.steps_so_far(), self.timeline.step_of_next_batch)

    def _work(self) -> float:
        return self.timeline.work_done + self.timeline.work_skipped


def _note_its_sampler(evaluation: Evaluation, loader: DataLoader[Any]) -> None:
    batches = loader.batch_sampler
    evaluation.has_own_sampler = type(batches) is not BatchSampler
    evaluation.is_padded_by_torch = type(loader.sampler) is DistributedSampler and not evaluation.has_own_sampler
    evaluation.drops_batches = bool(getattr(batches, "drop_last", False))
    if isinstance(loader.dataset, IterableDataset):
        evaluation.samples = length_of(loader.dataset) if evaluation.drops_batches else None
        evaluation.has_own_sampler = True
    elif evaluation.is_shared or evaluation.has_own_sampler:
        evaluation.samples = length_of(loader.dataset) if batches is not None else None
    else:
        evaluation.samples = length_of(batches.sampler)  # type: ignore[union-attr]


def _obstacle(loader: DataLoader[Any], loop: Location) -> str:
    if isinstance(loader.dataset, IterableDataset):
        return "it is a stream"
    if type(loader.batch_sampler) is not BatchSampler:
        return "it has a batch sampler of its own"
    return "its loop counts on the batch size" if source.counts_on_the_batch_size(loop) else ""


def _root_of(dataset: Any) -> Any:
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    return dataset


def _definition(function: Any) -> Location | None:
    """Return the first line of a function or of an object's `__call__`, if that is the user's."""
    function = function.func if isinstance(function, functools.partial) else function
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    is_users = code is not None and stack.owner_of(code) is Owner.USER
    return stack.location(code, 0, code.co_firstlineno) if code and is_users else None
