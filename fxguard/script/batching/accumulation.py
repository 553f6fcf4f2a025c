"""Follow the micro-batches of each update: how each item in them is weighed, and whether any is left out."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...core import private
from ...core.location import Location
from ..inside import stack
from ..inside.model_checks import ModelChecks
from ..inside.timeline import Batch, Timeline
from . import findings
from .findings import ChosenRules
from .records import Moment

_LEAST_MISPLACED, _LEAST_LEFT_OUT = 0.02, 0.01  # of all weight, and of an epoch's micro-batches
_MOST_UPDATES = 64  # that are measured
_EQUAL = 0.01  # a scaler's and a schedule's rounding
_LOSS = re.compile(r"loss|entropy|^mean$|^sum$")
_WEIGHING = (
    'sum each micro-batch\'s losses, with reduction="sum", and divide by the number of items in the whole update'
)
_UPDATING = "make an update at the last batch too, as in `if (i + 1) % steps == 0 or i + 1 == len(loader)`"


@dataclass
class _LossTerm:
    """One mean or sum in a loss."""

    items: float
    weight: float = 0.0  # of all its items together


@dataclass
class _MicroBatch:
    lines: tuple[Location, ...]  # the user's that lead to its backward
    batch: Batch | None
    terms: list[_LossTerm]  # none if it was not measured

    @property
    def is_last(self) -> bool:
        return self.batch is not None and self.batch is self.batch.of.latest and self.batch.of.is_whole


class Accumulation:
    def __init__(self, timeline: Timeline, checks: ModelChecks, rules: ChosenRules) -> None:
        self.timeline, self.checks, self.rules = timeline, checks, rules
        self._pending: list[_MicroBatch] = []  # since the last update
        self._lengths = Counter[int]()  # of the updates, in micro-batches
        self._misplaced: list[float] = []  # in each update that was measured
        self._worst: tuple[float, list[_LossTerm], Location, Moment] | None = None
        self._loss_line: Location | None = None
        self._has_asked = False  # for a whole update to be computed

    @property
    def is_measuring(self) -> bool:
        return self._lengths.total() < _MOST_UPDATES and len(self._pending) < _MOST_UPDATES**2

    def note_call(self, name: str, result: Any) -> None:
        """See a torch call of a computed step, which may be the one that makes the loss."""
        if _LOSS.search(name) and isinstance(result, torch.Tensor) and result.requires_grad and not result.dim():
            self._loss_line = self._loss_line or stack.users_line(sys._getframe())

    def before_backward(self, loss: Any) -> None:
        batch = self.timeline.step.batch
        is_real = batch is None or batch.is_real
        terms = _terms_of(loss) if self.is_measuring and is_real and isinstance(loss, torch.Tensor) else []
        self._pending.append(_MicroBatch(tuple(stack.users_lines(sys._getframe())), batch, terms))
        del self._pending[: -(_MOST_UPDATES**2)]

    def after_update(self) -> None:
        group = self._take_pending()
        if not group:
            return
        earlier = [each for each in group if each.batch and group[-1].batch and each.batch.of is not group[-1].batch.of]
        if earlier and len(group) > self._usual_length > 1 and earlier[-1].is_last:
            self._report_left_out(earlier, "get no update until the next epoch, and in the last epoch none")
        if self.is_measuring and len(group) > 1:
            self._measure(group)
        self._lengths[len(group)] += 1

    def before_clearing(self, owner: Any) -> None:
        group = self._take_pending()
        if group and group[-1].is_last and self._is_short(group, isinstance(owner, torch.optim.Optimizer)):
            self._report_left_out(group, "are in no update")

    def finish(self) -> None:
        """Where a count of steps goes on over the epochs, only the whole job's last are lost, which is no fault."""
        group = self._take_pending()
        last = group[-1].batch if group else None
        if last and last.of.number == 1 and group[-1].is_last and self._is_short(group, False):
            self._report_left_out(group, "are in no update")
        self._report_weights()

    def _take_pending(self) -> list[_MicroBatch]:
        """Return the backwards of the commonest line. A GAN's other lines are other terms of one loss."""
        pending, self._pending = self._pending, []
        if len(pending) < 2:
            return pending
        lines, _ = Counter(each.lines for each in pending).most_common(1)[0]
        return [each for each in pending if each.lines == lines]

    @property
    def _usual_length(self) -> int:
        return max(self._lengths, key=lambda length: (self._lengths[length], length), default=0)

    def _is_short(self, group: Sequence[_MicroBatch], has_an_optimizer: bool) -> bool:
        """Whether these are too few for an update. With no update at all, they may be a whole epoch."""
        return len(group) < self._usual_length or (has_an_optimizer and not self._lengths and len(group) > 1)

    def _report_left_out(self, group: Sequence[_MicroBatch], fate: str) -> None:
        last = group[-1]
        assert last.batch is not None
        batches = last.batch.position + 1
        count = len({each.batch.position for each in group if each.batch})
        if last.lines and count >= _LEAST_LEFT_OUT * batches and findings.ACCUMULATION in self.rules:
            message = f"The last {count} of an epoch's {batches:,} micro-batches ({count / batches:.1%}) {fate}"
            moment = Moment(self.timeline.steps_so_far(), self.timeline.step.number)
            fields = {"suggestion": _UPDATING, "module": "updates"}
            self.checks.report(findings.warning(findings.ACCUMULATION, last.lines[0], message, moment, **fields))

    def _measure(self, group: Sequence[_MicroBatch]) -> None:
        if len({id(each.batch and each.batch.of.lane) for each in group}) > 1:
            return  # several tasks, each of which is meant to have its own weight
        if len({len(each.terms) for each in group}) > 1 or not group[0].terms:
            self._compute_the_next(len(group))
            return
        terms = max(map(list, zip(*(each.terms for each in group), strict=True)), key=_misplaced_share)
        self._misplaced.append(_misplaced_share(terms))
        if self._misplaced[-1] > (self._worst[0] if self._worst else 0) and group[0].lines:
            moment = Moment(self.timeline.steps_so_far(), self.timeline.step.number)
            self._worst = self._misplaced[-1], terms, self._loss_line or group[0].lines[0], moment

    def _compute_the_next(self, length: int) -> None:
        """A loss inside a replayed model cannot be measured, so one update is computed if that is affordable."""
        timeline = self.timeline
        if (
            not self._has_asked
            and not self._misplaced
            and length * timeline.step.work <= timeline.orders.budgets.update_work
        ):
            self._has_asked = True
            for ahead in range(1, length + 1):
                timeline.compute_later(ahead, "The weights of its micro-batches are measured")

    def _report_weights(self) -> None:
        share = sum(self._misplaced) / max(len(self._misplaced), 1)
        if self._worst and share >= _LEAST_MISPLACED and findings.ACCUMULATION in self.rules:
            _, terms, line, moment = self._worst
            fewest, most = (round(pick(term.items for term in terms)) for pick in (min, max))
            message = (
                f"Accumulation misplaces {share:.0%} of the weight: a micro-batch of {fewest:,} tokens or samples "
                f"counts as much as one of {most:,}"
            )
            self.checks.report(findings.warning(findings.ACCUMULATION, line, message, moment, suggestion=_WEIGHING))


def _misplaced_share(terms: Sequence[_LossTerm]) -> float:
    """Return the share of the weight that would move if each item had the same, where each micro-batch has."""
    weights, items = [term.weight for term in terms], sum(term.items for term in terms)
    if not items or not min(weights) > 0 or not max(weights) <= (1 + _EQUAL) * min(weights) < float("inf"):
        return 0.0
    return sum(abs(1 / len(terms) - term.items / items) for term in terms) / 2


def _terms_of(loss: torch.Tensor) -> list[_LossTerm]:
    """Return the loss's terms. The backward that is about to run fills in their weights."""
    terms = []
    for node, items, is_a_mean in private.reductions_behind(loss):
        terms.append(_LossTerm(items))
        node.register_prehook(_noting(terms[-1], 1 if is_a_mean else items))
    return terms


def _noting(term: _LossTerm, factor: float) -> Callable[[Any], None]:
    def note(gradients: Any) -> None:
        if gradients[0] is not None and gradients[0].numel() == 1:
            term.weight = abs(float(gradients[0].detach())) * factor

    return note
