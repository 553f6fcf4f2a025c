"""Go through a DataLoader at its real length. Batches are read as far as the budgets go, and replayed after that."""

from __future__ import annotations

import collections
import copy
import functools
import itertools
import sys
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from ...core import tree
from ...core.contents import length_of
from ..account import Lane
from ..batching.watch import BatchingWatch
from ..inside import stack
from ..inside.switch import Switch
from ..inside.timeline import Batch, LoaderOrigin, Timeline
from . import loader_names
from .flags import Flags, own_flags, shared_flags
from .modules import ModuleReplay
from .sources import WORKERS_BYTES, DataSource, key_of

_BYTES_IN_A_UNIT = 300  # of work
_MOST_SOURCES = 32  # past this, loaders that differ only in their length are one, as where the data grows each round
_END = object()


class LoaderReplay:
    def __init__(self, timeline: Timeline, switch: Switch, modules: ModuleReplay, batching: BatchingWatch) -> None:
        self.timeline, self.switch, self.modules, self.batching = timeline, switch, modules, batching
        self.original: Callable[[DataLoader[Any]], Iterator[Any]] = DataLoader.__iter__
        #: The last error that a loader raised, with its data set and the indices of its batch.
        self.failure: tuple[BaseException, Any, Sequence[Any]] | None = None
        self._sources: dict[Any, DataSource] = {}

    def making(self, original: Callable[..., None]) -> Callable[..., None]:
        """Return a stand-in for `DataLoader.__init__`, which notes the user's line that the loader comes from."""

        @functools.wraps(original)
        def make(loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
            original(loader, *args, **kwargs)
            self.timeline.origins[loader] = loader_names.origin_of(sys._getframe())

        return make

    def iterating(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in for `DataLoader.__iter__`."""

        @functools.wraps(original)
        def iterate(loader: DataLoader[Any]) -> Any:
            if not self.switch.is_on or self.timeline.process.is_forked:
                return original(loader)
            with self.switch.off():
                is_a_stream = isinstance(loader.dataset, IterableDataset)
                samples = None if is_a_stream else length_of(loader.dataset)
                source = self._source_of(loader, samples, sys._getframe(1))
                if not source.begin_pass(loader, samples) and not self.timeline.is_free:
                    name = source.lane.name
                    self.timeline.account.note(
                        f"The data set of {name} keeps changing, and was not read again each time."
                    )
                return (StreamPass if is_a_stream else IndexedPass)(self, loader, source)

        return iterate

    def _source_of(self, loader: DataLoader[Any], samples: int | None, caller: FrameType) -> DataSource:
        length = samples if len(self._sources) < _MOST_SOURCES else None
        key = type(loader.dataset), length, loader.batch_size, type(loader.sampler), tuple(stack.users_lines(caller))
        if key not in self._sources:
            account, orders = self.timeline.account, self.timeline.orders
            origin = self.timeline.origins.get(loader, LoaderOrigin())
            lane = Lane(loader_names.new_name(loader, origin, caller, {each.name for each in account.lanes}))
            lane.built, lane.is_shared = origin.line, account.ranks > 1 and _is_shared_out(loader)
            account.lanes.append(lane)
            budgets = orders.budgets
            flags: Callable[[int], Flags] = own_flags
            if lane.is_shared:  # a sample that one rank has read counts as read on all
                budgets = replace(budgets, read_whole_bytes=budgets.read_whole_bytes * account.ranks)
                flags = functools.partial(shared_flags, orders.folder, (account.world, lane.name), lane)
            self._sources[key] = DataSource(lane, budgets, self.modules.lender, flags)
        return self._sources[key]


class LoaderPass:
    """What the script gets in place of a loader's iterator."""

    def __init__(self, replay: LoaderReplay, loader: DataLoader[Any], source: DataSource) -> None:
        self.replay, self.loader, self.source, self.timeline = replay, loader, source, replay.timeline
        self.length = None if isinstance(loader.dataset, IterableDataset) else length_of(loader)
        usual_rows = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.record = self.timeline.begin_pass(source.lane, self.length, usual_rows)
        replay.batching.begin_pass(self.record, loader)
        self.position = 0  # of the next batch
        self.is_scripts_thread = True  # that has asked for it
        self.reader: Iterator[Any] | None = None  # torch's own iterator, while batches are really read

    def __iter__(self) -> LoaderPass:
        return self

    def __len__(self) -> int:
        return len(self.loader)

    def __next__(self) -> Any:
        with self.replay.switch.off() as off:
            self.is_scripts_thread = off.was_on
            batch = self.fetch()
            if batch is _END and off.was_on:
                self.timeline.end_pass(self.record)
        if batch is _END:
            raise StopIteration
        return batch

    def fetch(self) -> Any:
        """Return the next batch, or _END."""
        raise NotImplementedError

    def announce(self, rows: int | None, is_real: bool, indices: Sequence[Any] = ()) -> None:
        """A thread that fetches ahead says nothing about where the script's steps begin."""
        if self.is_scripts_thread:
            self.timeline.give(Batch(self.record, self.position, rows, is_real, indices))
        self.position += 1

    def delivered(self, batch: Any, rows: int | None, indices: Sequence[Any]) -> Any:
        """Take a real batch in, and return what the script is to get."""
        source, timeline = self.source, self.timeline
        cost = source.note_read(batch, indices)
        if self.position or source.lane.passes == 1:
            source.bytes_read += cost
        else:
            source.bytes_revisited += cost
        timeline.work_done += cost / _BYTES_IN_A_UNIT
        has_new_rows = rows not in source.by_rows and bool(source.by_rows) and source.can_be_replayed
        is_thrifty = self.replay.modules.work_on_shapes > timeline.orders.budgets.shapes_work and not self.is_ordered()
        if not source.is_worth_running(batch, rows, not self.position, is_thrifty):
            source.lane.batches_not_run += 1
            return self.replayed(source.by_rows[rows], rows)
        self.announce(rows, is_real=True, indices=indices)
        if has_new_rows and self.is_scripts_thread and rows in source.by_rows:
            timeline.compute_rest_of_step("")  # so that the loop's own calls are watched from the step's start
        return batch

    def replayed(self, kept: Any, rows: int | None) -> Any:
        self.announce(rows, is_real=False)
        self.timeline.skip(self.source.bytes_of_a_batch / _BYTES_IN_A_UNIT)
        if self.is_scripts_thread:
            self.timeline.make_up_at(id(self.source), sys._getframe(), is_a_batch=True)
        return kept.fresh()

    def is_ordered(self, ahead: int = 0) -> bool:
        """Whether an earlier attempt has asked for the real batch, so many after the next."""
        return self.timeline.orders.computes(self.timeline.step_of_next_batch + ahead - self.record.runs_ahead)


class IndexedPass(LoaderPass):
    """The loader's own sampler gives every batch's indices. A copy of the loader reads those that are wanted."""

    def __init__(self, replay: LoaderReplay, loader: DataLoader[Any], source: DataSource) -> None:
        super().__init__(replay, loader, source)
        self.record.dataset = loader.dataset
        self.record.could_drop_last = type(loader.batch_sampler) is BatchSampler and not loader.batch_sampler.drop_last
        self.sampler_name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self.sampler = iter(getattr(loader, self.sampler_name))
        self.sampler = replay.batching.batches(self.record, self.sampler, loader.sampler)
        self.put_back: list[Any] = []  # what was drawn from the sampler, and has yet to be dealt with
        self.in_flight: collections.deque[Any] = collections.deque()  # and what the reader has been given
        if self._wants_first():
            self._start_reading()

    def fetch(self) -> Any:
        while True:
            if self.reader is not None and (batch := self._read()) is not _END:
                return batch
            drawn = self._draw()
            if drawn is _END:
                return _END
            indices, rows = self._indices_in(drawn)
            if not self._wants(indices, rows, ahead=0):
                kept = self.source.by_indices and self.source.by_indices.get(key_of(indices) or ())
                return self.replayed(kept or self.source.by_rows[rows], rows)
            self.put_back.append(drawn)
            self._start_reading()

    def _start_reading(self) -> None:
        twin = copy.copy(self.loader)
        vars(twin).update({self.sampler_name: _Gate(self), "persistent_workers": False})
        if twin.num_workers:
            self.source.bytes_revisited += WORKERS_BYTES
            self.timeline.work_done += WORKERS_BYTES / _BYTES_IN_A_UNIT
        self.reader = self.replay.original(twin)

    def next_wanted(self, is_first: bool) -> Any:
        """Return the indices of the reader's next batch, or _END at the first that need not be read. It asks early."""
        drawn = self._draw()
        if drawn is not _END and not is_first and not self._wants(*self._indices_in(drawn), ahead=len(self.in_flight)):
            self.put_back.append(drawn)
            return _END
        if drawn is not _END:
            self.in_flight.append(drawn)
        return drawn

    def _draw(self) -> Any:
        return self.put_back.pop() if self.put_back else next(self.sampler, _END)

    def _read(self) -> Any:
        assert self.reader is not None
        try:
            batch = next(self.reader)
        except StopIteration:
            self.reader = None
            return _END
        except Exception as error:
            indices, rows = self._indices_in(self.in_flight.popleft()) if self.in_flight else ([], None)
            self.announce(rows, is_real=True)
            self.replay.failure = error, self.loader.dataset, indices
            raise
        indices, rows = self._indices_in(self.in_flight.popleft())
        self.replay.batching.read(self.record, len(indices), batch)
        if not self.source.lane.trains:
            self.source.keep_for_later_passes(batch, indices)
        return self.delivered(batch, rows, indices)

    def _indices_in(self, drawn: Any) -> tuple[Sequence[Any], int | None]:
        """A loader with no batch size draws one key at a time, which may itself be a list of indices."""
        if type(drawn) is list:
            return drawn, len(drawn)
        if self.sampler_name == "sampler":
            return [drawn], None
        indices = drawn.tolist() if hasattr(drawn, "tolist") else list(drawn)
        return indices, len(indices)

    def _wants_first(self) -> bool:
        """The first batch of a later pass shows whether the script has changed its data."""
        source, number = self.source, self.source.lane.passes
        is_affordable = source.bytes_revisited < source.budgets.revisit_bytes
        return is_affordable or source.has_changed or not number & (number - 1) or self.timeline.is_free

    def _wants(self, indices: Sequence[Any], rows: int | None, ahead: int) -> bool:
        source, timeline = self.source, self.timeline
        if timeline.is_free or not source.can_be_replayed or (timeline.orders.computed and self.is_ordered(ahead)):
            return True
        if source.by_indices and key_of(indices) in source.by_indices:
            return False
        if rows not in source.by_rows and all(self._indices_in(drawn)[1] != rows for drawn in self.in_flight):
            return True
        is_a_first_scoring = not source.lane.trains and source.lane.passes == 1  # its ids and labels matter most
        return source.may_read(indices) and (is_a_first_scoring or time.time() < timeline.orders.end_of_reading)


class _Gate:
    """In place of a sampler. torch asks one for its iterator twice, and uses the second."""

    def __init__(self, of: IndexedPass) -> None:
        self.of = weakref.ref(of)  # a cycle would keep the workers of a pass that the script has left

    def __iter__(self) -> Iterator[Any]:
        is_first = True
        while (each := self.of()) is not None and (drawn := each.next_wanted(is_first)) is not _END:
            del each
            is_first = False
            yield drawn


class StreamPass(LoaderPass):
    """Only reading a stream tells its length. So it is read to its end once, and later training passes repeat that."""

    def __init__(self, replay: LoaderReplay, loader: DataLoader[Any], source: DataSource) -> None:
        super().__init__(replay, loader, source)
        self.reader = replay.original(loader)
        self.rows_met: list[tuple[int | None, int]] = []
        self.rows_to_come: Iterator[int | None] = iter(())

    def fetch(self) -> Any:
        if self.position == 1 and self._may_replay_the_rest():
            runs = (itertools.repeat(rows, count) for rows, count in self.source.rows_of_stream or ())
            self.reader, self.rows_to_come = None, itertools.islice(itertools.chain.from_iterable(runs), 1, None)
        if self.reader is None:
            rows: Any = next(self.rows_to_come, _END)
            return _END if rows is _END else self.replayed(self.source.by_rows[rows], rows)
        try:
            batch = next(self.reader, _END)
        except Exception:
            self.announce(None, is_real=True)
            raise
        if batch is _END:
            self._note_end()
            return _END
        rows = next((len(tensor) for tensor in tree.tensors(batch) if tensor.dim()), None)
        count = self.rows_met.pop()[1] if self.rows_met and self.rows_met[-1][0] == rows else 0
        self.rows_met.append((rows, count + 1))
        is_unread = self.source.rows_of_stream is None
        return self.delivered(batch, rows, [None] * (rows or 1) if is_unread else [])

    def _note_end(self) -> None:
        if self.source.rows_of_stream is None:
            self.source.lane.samples = self.source.lane.samples_read
        self.reader, self.source.rows_of_stream = None, self.rows_met

    def _may_replay_the_rest(self) -> bool:
        source, runs = self.source, self.source.rows_of_stream
        if not runs or not source.lane.trains or self.timeline.is_free or not source.can_be_replayed:
            return False
        is_any_ordered = any(map(self.is_ordered, range(sum(count for _, count in runs))))
        return not is_any_ordered and all(rows in source.by_rows for rows, _ in runs)


def _is_shared_out(loader: DataLoader[Any]) -> bool:
    """Whether the sampler is torch's DistributedSampler, or one that a library has made for the same job."""
    samplers = loader.sampler, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    counts = (getattr(sampler, name, None) for sampler in samplers for name in ("num_replicas", "num_processes"))
    return any(isinstance(count, int) and count > 1 for count in counts)
