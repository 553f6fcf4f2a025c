"""Read a loader's data, within bounds, for the batches most likely to kill the job."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ...batches import runs_of, share_read
from ...contract.loader import OddBatch
from ...core.clock import Clock
from ...core.contents import length_of
from ...core.policy import Policy
from ...core.progress import progress
from ...errors import UsageError
from ...isolate import settings
from ...sizes import SizeSet
from . import order as orders
from . import stream
from .budget import ReadingBudget
from .child import Tell
from .copies import Parts, Unreadable
from .extremes import Extreme, Extremes, Shapes
from .indexed import IndexedReading, reading_order
from .order import Batch, Order
from .reader import read_once
from .row_counts import RowCounts
from .samples import Fetcher, LoaderRaised, Samples

_MOST_REASONS = 3
_SHOWN_EVERY = 100  # samples
_TRIED_FOR_BATCHES = 64  # samples, to find two that can be read


class Pick(NamedTuple):
    """A sample or a batch that is worth running."""

    why: str  # reads well by itself: "sample 271 is the longest: 'tokens' has length 602"
    suspects: tuple[Any, ...]  # the sample, then the next most extreme ones
    batch: Batch = ()  # the loader's own that holds it, unless it may be in any
    is_whole: bool = False  # the batch was chosen for its place in the epoch, and not for a sample
    is_about_length: bool = False

    def is_about(self, index: Any) -> bool:
        return not self.is_whole and self.suspects[0] == index


@dataclass(frozen=True)
class Data:
    """What reading a loader has found."""

    order: Order
    samples: Samples
    read: int = 0
    total: int | None = None  # None for a stream that was not read to its end
    time_ran_out: bool = False  # the clock has left samples unread, and not the budget
    pool: Sequence[Any] = ()  # ordinary samples, with the longest first
    picks: Sequence[Pick] = ()
    further_picks: Sequence[Pick] = ()  # too many for a run each
    broken: Sequence[tuple[tuple[Any, ...], LoaderRaised]] = ()  # with the samples that it was raised for
    is_ragged: bool = False
    shapes: Mapping[Shapes, Sequence[Any]] = field(default_factory=dict)  # with the samples that have them
    misfits: Mapping[Any, str] = field(default_factory=dict)  # samples that cannot share a batch with most, and why

    @property
    def share_read(self) -> str:
        return share_read(self.read, self.total)

    def ordinary(self, size: int) -> tuple[Any, ...]:
        """Return the samples that stand for a batch of this size: a batch of the user's own sampler, if it has one."""
        return self._own_batches.get(size) or tuple(itertools.islice(itertools.cycle(self.pool), size))

    @cached_property
    def _own_batches(self) -> dict[int, tuple[Any, ...]]:
        is_plain = self.order.is_free or isinstance(self.order.population, range)
        return {} if is_plain else {len(batch): tuple(batch) for batch in reversed(self.order.batches)}

    def has_own_batch(self, size: int) -> bool:
        return size in self._own_batches


def sizes_of(loader: Any, policy: Policy, clock: Clock) -> Order:
    """Return the sizes of a loader that is passed as `batch` alone, without measuring an indexed data set."""
    with clock.keeping_back(1 - policy.reading_time_share):
        if not _is_stream(loader):
            return read_once(loader, lambda parts, _: orders.of_indices(loader, parts, None, policy, clock))
        data = _read_stream(loader, None, policy, clock)
    if data.broken:  # the sizes after it are unknown
        raise data.broken[0][1]
    return data.order


def read(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    """Read a loader's order and its samples. Only the first `most_batches` of an epoch count. Call it in `isolated`."""
    with clock.keeping_back(1 - policy.reading_time_share):
        data = (_read_stream if _is_stream(loader) else _read_indexed)(loader, most_batches, policy, clock)
    if not data.pool and loader.num_workers and loader.worker_init_fn:
        raise UsageError(
            f"{data.broken[0][1]}. If only worker_init_fn makes the samples readable, pass one batch as the example, "
            "and the loader as batch"
        )
    if not data.pool:
        raise data.broken[0][1]
    if hasattr(loader, "slice_fn") and loader.state.num_processes > 1:  # accelerate's dispatcher
        doubt = "One rank shares out this loader's batches, so every smaller size counts too."
        sizes = SizeSet(range(1, data.order.sizes.last + 1))
        population = data.pool if _is_stream(loader) else data.order.population  # a stream's other samples are gone
        data = replace(data, order=Order(sizes, population=population, is_free=True, doubt=doubt))
    data.samples.connect(loader)
    return _with_a_pool_that_stacks(data)


def _with_a_pool_that_stacks(data: Data) -> Data:
    """If samples of two shapes cannot share a batch, keep only those of the commonest as the ordinary ones."""
    if len(data.shapes) < 2 or data.order.sizes.last < 2:
        return data
    usual, *others = sorted(data.shapes, key=lambda shapes: -len(data.shapes[shapes]))
    alike = set(data.shapes[usual])
    pool = [index for index in data.pool if index in alike] or data.shapes[usual][:1]
    odd = [index for shapes in others for index in data.shapes[shapes][:1]]
    if data.samples.is_stream:
        pool, odd = ([index for index in each if index in data.samples.kept] for each in (pool, odd))
    if not pool or not odd or not _collates(data, [pool[0]] * 2) or _collates(data, [pool[0], odd[-1]]):
        return data
    notes = {
        index: f"sample {index} has {_spell(shapes)}, and sample {pool[0]} {_spell(usual)}"
        for shapes in others
        for index in data.shapes[shapes]
    }
    picks = [*data.picks, Pick(notes[odd[-1]], (odd[-1],), data.order.batch_with(odd[-1]))]
    return replace(data, pool=pool, picks=picks, misfits=notes, is_ragged=False, shapes={usual: data.shapes[usual]})


def _collates(data: Data, indices: Sequence[Any]) -> bool:
    try:
        data.samples.batch(indices)
    except LoaderRaised:
        return False
    return True


def _spell(shapes: Shapes) -> str:
    """Return the shapes of a sample's tensors, which were measured in a batch of one."""
    return " and ".join(str(shape[1:]) for _, shape in shapes if shape[1:]) or "no axis"


def odd_batches(data: Data, policy: Policy) -> tuple[OddBatch, ...]:
    """Collate the loader's sizes and a few small ones, and return those of its own with other rows than samples."""
    sizes, counts = data.order.sizes, RowCounts()
    tried = {*itertools.islice(sizes, policy.few_sizes), sizes.last, *range(2, 2 * policy.small_batch)}
    for size in tried:
        with contextlib.suppress(LoaderRaised):  # the sweep reports that
            counts.add(size, data.samples.batch(data.ordinary(size)))
    return tuple(odd for odd in counts.odd_batches() if odd.samples in sizes)


def _is_stream(loader: Any) -> bool:
    if loader.batch_sampler is None:
        raise Unreadable("it does not batch its samples itself")
    return isinstance(loader.dataset, IterableDataset)


def _read_indexed(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    """Read an indexed data set. Each stage has its own copy of it, since `__getitem__` may change a sample in place."""
    order = read_once(loader, lambda parts, _: orders.of_indices(loader, parts, most_batches, policy, clock))
    samples, total = Samples(), len(order.population)
    if getattr(loader.dataset, "__getitems__", None):
        first = list(itertools.islice(reading_order(order.population, policy.drawn_samples), _TRIED_FOR_BATCHES))
        samples.makes_batches = read_once(loader, lambda parts, _: Fetcher(parts, samples).makes_batches(first))

    def read_all(parts: Parts, tell: Tell) -> Data:
        fetcher, budget = Fetcher(parts, replace(samples, kept={})), ReadingBudget(policy, clock)
        reading = IndexedReading(fetcher, budget, tell)
        reading.read(reading_order(order.population, policy.drawn_samples))
        is_unread = budget.samples < total or order.is_partial
        data = Data(
            order=order,
            samples=fetcher.samples,
            read=budget.samples,
            total=length_of(parts.dataset) if order.is_partial else total,
            time_ran_out=is_unread and clock.left <= 0 and not budget.is_spent,
            broken=reading.broken,
        )
        return _with_picks(data, reading.extremes, reading.extremes.ordinary(), policy)

    with _progress(total) as show:
        return read_once(loader, read_all, show)


def _read_stream(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    def read_all(parts: Parts, tell: Tell) -> Data:
        return _measure_stream(loader, parts, most_batches, tell, policy, clock)

    with _progress(None) as show:
        return read_once(loader, read_all, show)


def _measure_stream(loader: Any, parts: Parts, most: int | None, tell: Tell, policy: Policy, clock: Clock) -> Data:
    """Number and measure a stream's samples as they arrive, and keep the batches that may be needed for a run."""
    samples, extremes = Samples(is_stream=True), Extremes(policy.small_batch)
    fetcher, budget = Fetcher(parts, samples), ReadingBudget(policy, clock)
    batches: list[range] = []
    kept: list[range] = []
    broken: list[tuple[tuple[Any, ...], LoaderRaised]] = []
    count, has_ended = 0, True
    settings.seed()
    with contextlib.closing(stream.batches_of(loader, parts.dataset)) as arriving:
        try:
            for batch in itertools.islice(arriving, most):
                indices = range(count, count + len(batch))
                is_first = count < policy.pool_samples or len(batch) not in map(len, kept)
                batches.append(indices)
                count += len(batch)
                has_extreme = False
                for index, sample in zip(indices, batch, strict=True):
                    has_extreme |= extremes.add(index, sample, fetcher.alone(sample))
                    budget.spend(extremes.last_bytes)
                if is_first or has_extreme:
                    samples.kept.update(zip(indices, batch, strict=True))
                    kept = _still_needed([*kept, indices], extremes, samples, policy)
                tell(count)
                if budget.has_ended:
                    has_ended = False
                    break
        except LoaderRaised as error:
            broken.append(((count,), error))
    if not batches:
        raise broken[0][1] if broken else orders.empty(loader, parts)
    order = Order(SizeSet(map(len, batches)), runs_of(map(len, batches)), batches=kept, population=range(count))
    if not has_ended and loader.drop_last:
        order = replace(order, runs=())
    elif not has_ended:
        doubt = "The stream was not read to its end, where a batch may be short, so every smaller size counts too."
        order = replace(order, sizes=SizeSet(range(1, loader.batch_size + 1)), runs=(), doubt=doubt)
    pool = [index for index in extremes.ordinary() if index in samples.kept] or list(samples.kept)
    time_ran_out = not has_ended and not budget.is_spent
    data = Data(order, samples, count, count if has_ended else None, time_ran_out, broken=broken)
    return _with_picks(data, extremes, pool, policy)


def _still_needed(batches: list[range], extremes: Extremes, samples: Samples, policy: Policy) -> list[range]:
    """Return the first batches, the first of each size and those with an extreme sample. Drop the others' samples."""
    held, first_of_size = extremes.held(), {len(batch): batch for batch in reversed(batches)}
    needed = [
        batch
        for batch in batches
        if batch.start < policy.pool_samples or batch is first_of_size[len(batch)] or not held.isdisjoint(batch)
    ]
    samples.kept = {index: samples.kept[index] for batch in needed for index in batch}
    return needed


def _with_picks(data: Data, extremes: Extremes, pool: list[Any], policy: Policy) -> Data:
    """Return the data with its ordinary samples, and with the samples and batches that are worth running."""
    order = data.order
    pool = pool[: policy.pool_samples]
    if pool:  # so that batches of all sizes are padded alike
        pool.insert(0, pool.pop(max(range(len(pool)), key=lambda at: extremes.traits[pool[at]].elements)))
    found = extremes.found()
    foremost = [entries[0] for entries in found]
    picks = [_pick(entries, foremost, order) for entries in found[: policy.most_picks]]
    others = [*foremost[policy.most_picks :], *(Extreme(0, index, text) for index, text in extremes.columns.leaders())]
    picked = {pick.suspects[0] for pick in picks}
    further = {each.index: _pick([each], [each], order) for each in reversed(others) if each.index not in picked}
    if not order.is_free:
        last_of_size = order.last_of_each_size()
        ends = [order.batches[0], *(last_of_size[size] for size in sorted(last_of_size)[: policy.few_sizes])]
        picks += [Pick(_own_batch(batch), tuple(batch), batch, is_whole=True) for batch in ends]
    is_ragged = len({traits.elements for traits in extremes.traits.values()}) > 1
    return replace(
        data, pool=pool, picks=picks, further_picks=list(further.values()), is_ragged=is_ragged, shapes=extremes.shapes
    )


def _pick(entries: list[Extreme], foremost: list[Extreme], order: Order) -> Pick:
    """Return the pick for one measure. `foremost` has the leader of each, since a sample may lead in several."""
    index = entries[0].index
    reasons = list(dict.fromkeys(entry.text for entry in foremost if entry.index == index))[:_MOST_REASONS]
    batch = order.batch_with(index)
    suspects = tuple(entry.index for entry in entries)
    return Pick(f"sample {index} {'; it '.join(reasons)}", suspects, batch, is_about_length=entries[0].is_length)


def _own_batch(batch: Batch) -> str:
    if len(batch) == 1:
        return f"sample {batch[0]} is alone in its batch"
    return f"the loader's own batch of {len(batch)} that starts with sample {batch[0]}"


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that is told how many samples have been read. A terminal gets a bar."""
    with contextlib.ExitStack() as stack:
        bar = None
        if sys.stderr is not None and sys.stderr.isatty():
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
            task = bar.add_task("fxguard: reading the data", total=total)
        logged = -_SHOWN_EVERY

        def show(count: int) -> None:
            nonlocal logged
            if bar is not None:
                bar.update(task, completed=count)
            if count >= logged + _SHOWN_EVERY:
                logged = count
                progress.debug("read %d of %s samples", count, "the stream's" if total is None else total)

        yield show
