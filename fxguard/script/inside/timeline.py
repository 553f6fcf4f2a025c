"""Cut a script's run into steps, and decide which of them are computed whole.

A step begins when a loader gives a batch. Where none does, it begins when a line calls its model a second time.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from ...core.location import Location
from ...core.wording import counted
from ..account import Lane, SkippedWork
from . import stack
from .process import ScriptProcess

_NO_LOADER = "no loader"
_ORDINALS = ("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")


class LoaderOrigin(NamedTuple):
    line: Location | None = None  # the user's, that makes the loader
    function: str = ""  # around that line, if it is named after a stage, as `val_dataloader` is


@dataclass(eq=False)
class Pass:
    """One run through a loader."""

    lane: Lane
    number: int  # from 1
    length: int | None  # in batches, if the loader knows it
    usual_rows: int | None
    first_step: int | None = None
    latest: Batch | None = None
    runs_ahead: bool = False  # its user fetches each batch a step early, as accelerate does
    has_ended: bool = False
    fetched_at: Location | None = None  # the user's innermost line, at its first batch
    is_a_trainers: bool = False  # one call there has run the model too, as `trainer.fit(model)` does
    rows: int = 0  # of its batches so far
    dataset: Any = None  # if that is indexed
    could_drop_last: bool = False  # torch cuts its batches, and keeps the short one
    trains: bool = False

    @property
    def is_whole(self) -> bool:
        """Whether it has given its last batch. A trainer may not ask for another."""
        return self.latest is not None and (self.has_ended or self.latest.position + 1 == self.length)


@dataclass(slots=True)
class Batch:
    of: Pass
    position: int  # from 0
    rows: int | None
    is_real: bool
    indices: Sequence[Any] = ()  # of its samples, if it is real

    @property
    def is_short(self) -> bool:
        return self.rows is not None and self.of.usual_rows not in (None, self.rows)


@dataclass(slots=True)
class ScriptStep:
    number: int
    is_computed: bool  # whole, from here to its end
    batch: Batch | None = None
    novelty: str = ""  # a sentence without its full stop
    sites: set[Any] = field(default_factory=set)  # of its outermost model calls
    models: list[Any] = field(default_factory=list)  # those that it has computed
    work: float = 0.0  # computed or not
    has_replayed: bool = False
    trains: bool = False
    has_updated: bool = False
    lacks_other_ranks: bool = False  # one of them has replayed it

    @property
    def is_skipping(self) -> bool:
        """Whether its gradients are made up, so that nothing need be done with them."""
        return self.lacks_other_ranks or (self.has_replayed and not self.is_computed)


class Timeline:
    def __init__(self, process: ScriptProcess) -> None:
        self.process, self.account, self.orders = process, process.account, process.orders
        self.work_done = self.work_skipped = 0.0
        self.training_steps = 0
        self.passes_begun = 0
        self.step = ScriptStep(0, is_computed=True)
        self.at_end_of_computed_step: list[Callable[[ScriptStep], None]] = []
        self.latest_pass: Pass | None = None  # that has given a batch
        self.origins: weakref.WeakKeyDictionary[Any, LoaderOrigin] = weakref.WeakKeyDictionary()  # of each loader
        self.saved_at: set[Location] = set()
        self._dearest_step: dict[int, float] = {}  # by the id of a lane
        self._bare_lane: Lane | None = None
        self._counted = 0, 0  # the steps that are over, computed and replayed
        self._due: dict[int, str] = {}  # the steps to come that are to be computed, with what is new
        self._stale_batches_at: set[Location] = set()
        self._sites_made_up: set[Any] = set()
        process.refresh = self._refresh

    @property
    def is_free(self) -> bool:
        """Whether so little has been done that nothing is skipped yet."""
        return self.work_done < self.orders.budgets.free_work

    def begin_pass(self, lane: Lane, length: int | None, usual_rows: int | None) -> Pass:
        lane.passes += 1
        lane.batches = length
        self.passes_begun += 1
        return Pass(lane, lane.passes, length, usual_rows)

    @property
    def step_of_next_batch(self) -> int:
        return self.step.number + bool(self.step.sites)

    def give(self, batch: Batch) -> None:
        """Take note of the batch that a loader is about to return, or has failed on."""
        if self.step.sites:
            self._next_step()
        current, earlier = batch.of, batch.of.latest
        if earlier is None:
            current.fetched_at = stack.users_line(sys._getframe())
        if batch.position == 1 and batch is not earlier and self.step.batch is earlier:  # no model has seen the first
            current.runs_ahead = True
        self.step.batch = earlier if current.runs_ahead else batch
        current.rows += (batch.rows or 0) if batch is not earlier else 0
        current.latest, self.latest_pass = batch, current

    def end_pass(self, ended: Pass) -> None:
        if ended.runs_ahead and ended.latest:  # its last batch is still to be used
            self.give(ended.latest)
            ended.runs_ahead = False
        else:
            ended.has_ended = True

    def fail_at(self, lines: list[Location]) -> None:
        """Take note of the user's lines in a traceback. A trainer may have left its pass without reading to the end."""
        current = self.step.batch.of if self.step.batch else None
        if current and current.is_a_trainers and current.fetched_at not in lines:
            current.has_ended = True

    def call_model(self, site: Any) -> ScriptStep:
        """Take note of an outermost call of a model, and return the step that it belongs to."""
        step, batch = self.step, self.step.batch
        if batch and batch.of.has_ended:
            step = self._next_step() if step.sites else step
            step.batch = None
        elif site in step.sites and (batch is None or step.has_updated):
            step = self._next_step()
            step.batch = batch if batch and batch.position + 1 != batch.of.length else None
        if not step.sites:
            self._enter(step)
        step.sites.add(site)
        return step

    def note_backward(self) -> None:
        self.step.trains = True
        if self.step.batch:
            self.step.batch.of.trains = True

    def compute_rest_of_step(self, novelty: str) -> None:
        self.step.is_computed = True
        self.step.novelty = self.step.novelty or novelty

    def compute_later(self, steps: int, novelty: str) -> None:
        """For what turns out to be new when part of its step has been replayed already."""
        self._due.setdefault(self.step.number + steps, novelty)

    def spend(self, work: float) -> None:
        self.work_done += work
        self.step.work += work

    def skip(self, work: float) -> None:
        self.work_skipped += work
        self.step.work += work

    def skip_exchange(self) -> None:
        """Take note that the ranks have not sent each other what they would, since one has made it up."""
        self.step.lacks_other_ranks = True
        self.skip(1)

    @property
    def steps_computed(self) -> int:
        return self._counted[0]

    @property
    def training_steps_made(self) -> int:
        """With the present step, once it has begun a backward."""
        return self.training_steps + (self.step.trains and self.step.number >= sum(self._counted))

    def make_up_at(self, site: Any, frame: FrameType, is_a_batch: bool = False) -> None:
        """Take note of the user's lines that get something replayed. The stack is read once for each site and pass."""
        if site not in self._sites_made_up:
            self._sites_made_up.add(site)
            (self._stale_batches_at if is_a_batch else self.account.made_up_at).update(stack.users_lines(frame))

    def _enter(self, step: ScriptStep) -> None:
        if not self.account.has_called_a_model:
            self.account.has_called_a_model = True
            self.process.report()  # at once, since that call may kill the interpreter
        self.process.withheld = self.process.program = ""
        current = step.batch.of if step.batch else None
        is_first = current is not None and current.first_step is None
        if current and is_first:
            current.first_step = step.number
            current.is_a_trainers = stack.is_within(sys._getframe(), current.fetched_at)
            self._sites_made_up.clear()
        lane = self._lane_of(step)
        lane.steps += 1
        lane.spans.add(step.number, is_a_new_span=is_first)

    def _lane_of(self, step: ScriptStep) -> Lane:
        if step.batch:
            return step.batch.of.lane
        if self._bare_lane is None:
            self._bare_lane = Lane(_NO_LOADER)
            self.account.lanes.append(self._bare_lane)
        return self._bare_lane

    def _next_step(self) -> ScriptStep:
        self.end_step()
        number = self.step.number + 1
        novelty = self._due.pop(number, "")
        self.step = ScriptStep(number, self.is_free or self.orders.computes(number) or bool(novelty), novelty=novelty)
        return self.step

    def end_step(self) -> None:
        step, (computed, replayed) = self.step, self._counted
        if not step.sites or step.number < computed + replayed:
            return
        if step.is_computed:
            for listener in self.at_end_of_computed_step:
                listener(step)
        lane = self._lane_of(step)
        if step.trains:
            lane.trains = True
            self.training_steps += 1
        if step.has_replayed:
            self._counted = computed, replayed + 1
        else:
            self._counted = computed + 1, replayed
            self.account.computed.add(step.number)
            self._dearest_step[id(lane)] = max(step.work, self._dearest_step.get(id(lane), 0.0))

    def skipped(self) -> SkippedWork:
        step = self.step
        first = step.batch.of.first_step if step.batch else 0
        lane = step.batch.of.lane if step.batch else self._bare_lane
        return SkippedWork(
            work=self.work_skipped,
            is_in_this_step=step.has_replayed or step.lacks_other_ranks or bool(step.batch and not step.batch.is_real),
            work_of_a_step=max(step.work, self._dearest_step.get(id(lane), 0.0)),
            start_of_pass=step.number if first is None else first,
            trains=bool(lane and lane.trains),
            made_up_at=frozenset(self.account.made_up_at),
            stale_batches_at=frozenset(self._stale_batches_at),
            is_on_a_real_batch=bool(step.batch and step.batch.is_real and not self.is_between_passes),
            saved_at=frozenset(self.saved_at),
        )

    @property
    def is_between_passes(self) -> bool:
        return bool(self.step.batch and self.step.batch.of.has_ended)

    def steps_so_far(self) -> str:
        """Say how far the training has come."""
        return _after(self.training_steps_made)

    def when(self, says_what_is_new: bool = True) -> str:
        """Say when the real run gets to where the script is now."""
        step, batch = self.step, self.step.batch
        is_over = self.is_between_passes
        trained = self.training_steps_made if is_over else self.training_steps
        rank = [f"on rank {self.account.rank}"] if self.account.ranks > 1 else []
        if not step.sites and not step.number and not batch:
            return ", ".join(["before its first step", *rank])
        parts = [_after(trained)]
        parts += rank
        if batch:
            which = f"the {ordinal(batch.of.number)} pass over {batch.of.lane.name}"
            place = "at the end" if is_over else f"in the {ordinal(batch.position + 1)} batch"
            parts.append(f"{place} of {which}")
        elif step.number != trained:
            parts.append(f"in step {step.number + 1:,}")
        news = (_short_batch(batch) or ("" if is_over else step.novelty)) if says_what_is_new else ""
        return ". ".join(filter(None, (", ".join(parts), news)))

    def _refresh(self) -> None:
        account, step = self.account, self.step
        computed, replayed = self._counted
        is_under_way = bool(step.sites) and step.number >= computed + replayed
        account.steps_computed = computed + (is_under_way and not step.has_replayed)
        account.steps_replayed = replayed + (is_under_way and step.has_replayed)
        account.step, account.training_steps, account.skipped = step.number, self.training_steps_made, self.skipped()
        account.moment = self.when(says_what_is_new=False)
        if batch := step.batch:
            total = f" of {batch.of.length:,}" if batch.of.length else ""
            account.progress = (
                f"pass {batch.of.number:,} over {batch.of.lane.name}, batch {batch.position + 1:,}{total}"
            )


def _after(trained: int) -> str:
    return f"after {counted(trained, 'training step')}" if trained else "before any training step has ended"


def _short_batch(batch: Batch | None) -> str:
    if batch is None or batch.rows is None or not batch.is_short:
        return ""
    others = f"the others {batch.of.usual_rows:,}" if batch.position else f"the batch size is {batch.of.usual_rows:,}"
    return f"Its {'last' if batch.position else 'only'} batch has {counted(batch.rows, 'row')}, and {others}"


def ordinal(number: int) -> str:
    if number <= len(_ORDINALS):
        return _ORDINALS[number - 1]
    suffix = "th" if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number:,}{suffix}"
