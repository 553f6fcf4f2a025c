"""Read a loader's data, within bounds, for the batches most likely to kill the job."""

from __future__ import annotations

import contextlib
import itertools
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from ...batches import runs_of
from ...core.clock import Clock
from ...core.policy import Policy
from ...core.progress import progress
from ...errors import UsageError
from ...isolate import settings
from ...sizes import SizeSet
from . import order as orders
from . import stream
from .child import Tell
from .copies import Parts, Unreadable
from .extremes import Extreme, Extremes, Shapes
from .order import Batch, Order
from .reader import read_once
from .samples import Fetcher, LoaderRaised, Samples

_MOST_REASONS = 3
_SHOWN_EVERY = 100  # samples
_ALWAYS_READ = 64  # samples, however late it is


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
    order: Order
    samples: Samples
    read: int = 0
    total: int | None = None  # None for a stream that was not read to its end
    pool: Sequence[Any] = ()  # ordinary samples, with the longest first
    picks: Sequence[Pick] = ()
    broken: Sequence[tuple[tuple[Any, ...], LoaderRaised]] = ()  # with the samples that it was raised for
    is_ragged: bool = False
    shapes: Mapping[Shapes, Sequence[Any]] = field(default_factory=dict)  # with the samples that have them

    def ordinary(self, size: int) -> tuple[Any, ...]:
        """The samples that stand for a batch of this size. A sampler of the user's may have its reasons."""
        return self._own_batches.get(size) or tuple(itertools.islice(itertools.cycle(self.pool), size))

    @cached_property
    def _own_batches(self) -> dict[int, tuple[Any, ...]]:
        is_plain = self.order.is_free or isinstance(self.order.population, range)
        return {} if is_plain else {len(batch): tuple(batch) for batch in reversed(self.order.batches)}

    def has_own_batch(self, size: int) -> bool:
        return size in self._own_batches


def sizes_of(loader: Any, policy: Policy, clock: Clock) -> Order:
    """For a loader that is not the example too."""
    with clock.keeping_back(1 - policy.reading_time_share):
        if not _is_stream(loader):
            return read_once(loader, lambda parts, _: orders.of_indices(loader, parts, None, policy, clock))
        data = _read_stream(loader, None, policy, clock)
    if data.broken:  # the sizes after it are unknown
        raise data.broken[0][1]
    return data.order


def read(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    """Call this inside `sandbox.isolated`. Only the first `most_batches` of an epoch count."""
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
    return data


def _is_stream(loader: Any) -> bool:
    if loader.batch_sampler is None:
        raise Unreadable("it does not batch its samples itself")
    return isinstance(loader.dataset, IterableDataset)


def _read_indexed(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    """Each stage has its own copy of the data set, since `__getitem__` may change a sample in place."""
    order = read_once(loader, lambda parts, _: orders.of_indices(loader, parts, most_batches, policy, clock))
    chosen, samples = _spread_over(order.population, policy.read_samples), Samples()
    if getattr(loader.dataset, "__getitems__", None):
        first = chosen[:_ALWAYS_READ]
        samples.makes_batches = read_once(loader, lambda parts, _: Fetcher(parts, samples).makes_batches(first))

    def survey(parts: Parts, tell: Tell) -> Data:
        return _survey_indexed(Fetcher(parts, replace(samples, kept={})), order, chosen, tell, policy, clock)

    with _progress(len(chosen)) as show:
        return read_once(loader, survey, show)


def _survey_indexed(
    fetcher: Fetcher, order: Order, chosen: list[Any], tell: Tell, policy: Policy, clock: Clock
) -> Data:
    samples, extremes = fetcher.samples, Extremes(policy.small_batch)
    broken = []
    settings.seed()
    for count, index in enumerate(chosen, 1):
        try:
            sample = fetcher.read(index)
        except LoaderRaised as error:
            broken.append(((index,), error))
        else:
            if extremes.add(index, sample, fetcher.alone(sample)):
                samples.kept = {i: samples.kept.get(i, sample) for i in extremes.held()}
        tell(count)
        if _is_enough(count, extremes, policy, clock):
            break
    data = Data(order, samples, count, len(order.population), broken=broken[: policy.most_picks])
    return _with_picks(data, extremes, extremes.ordinary(), policy)


def _spread_over(population: Sequence[Any], most: int) -> list[Any]:
    """Both ends, where sorted data has its extremes, and then a seeded draw, so that reading may stop anywhere."""
    drawn = random.Random(0).sample(range(len(population)), min(most, len(population)))
    return [population[position] for position in dict.fromkeys((0, len(population) - 1, *drawn))][:most]


def _is_enough(count: int, extremes: Extremes, policy: Policy, clock: Clock) -> bool:
    is_spent = count >= policy.read_samples or extremes.bytes >= policy.read_bytes
    return is_spent or (clock.left <= 0 and count >= _ALWAYS_READ)


def _read_stream(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Data:
    def survey(parts: Parts, tell: Tell) -> Data:
        return _survey_stream(loader, parts, most_batches, tell, policy, clock)

    with _progress(None) as show:
        return read_once(loader, survey, show)


def _survey_stream(loader: Any, parts: Parts, most: int | None, tell: Tell, policy: Policy, clock: Clock) -> Data:
    """A stream's samples are numbered as they arrive. Those of each batch that may be needed are kept."""
    samples, extremes = Samples(is_stream=True), Extremes(policy.small_batch)
    fetcher = Fetcher(parts, samples)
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
                is_extreme = [
                    extremes.add(i, sample, fetcher.alone(sample)) for i, sample in zip(indices, batch, strict=True)
                ]
                if is_first or any(is_extreme):
                    samples.kept.update(zip(indices, batch, strict=True))
                    kept = _still_needed([*kept, indices], extremes, samples, policy)
                tell(count)
                if _is_enough(count, extremes, policy, clock):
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
    data = Data(order, samples, count, count if has_ended else None, broken=broken)
    return _with_picks(data, extremes, pool, policy)


def _still_needed(batches: list[range], extremes: Extremes, samples: Samples, policy: Policy) -> list[range]:
    """The first ones, the first of each size, and those with an extreme sample. The others' samples are dropped."""
    held, first_of_size = extremes.held(), {len(batch): batch for batch in reversed(batches)}
    needed = [
        batch
        for batch in batches
        if batch.start < policy.pool_samples or batch is first_of_size[len(batch)] or not held.isdisjoint(batch)
    ]
    samples.kept = {index: samples.kept[index] for batch in needed for index in batch}
    return needed


def _with_picks(data: Data, extremes: Extremes, pool: list[Any], policy: Policy) -> Data:
    order = data.order
    pool = pool[: policy.pool_samples]
    if pool:  # so that batches of all sizes are padded alike
        pool.insert(0, pool.pop(max(range(len(pool)), key=lambda at: extremes.traits[pool[at]].elements)))
    found = extremes.found()[: policy.most_picks]
    foremost = [entries[0] for entries in found]
    picks = [_pick(entries, foremost, order) for entries in found]
    if not order.is_free:
        last_of_size = {len(batch): batch for batch in order.batches}
        ends = [order.batches[0], *(last_of_size[size] for size in sorted(last_of_size)[: policy.few_sizes])]
        picks += [Pick(_own_batch(batch), tuple(batch), batch, is_whole=True) for batch in ends]
    is_ragged = len({traits.elements for traits in extremes.traits.values()}) > 1
    return replace(data, pool=pool, picks=picks, is_ragged=is_ragged, shapes=extremes.shapes)


def _pick(entries: list[Extreme], foremost: list[Extreme], order: Order) -> Pick:
    """`foremost` has the first entry of every measure. Any in which this sample leads may be why it fails."""
    index = entries[0].index
    reasons = list(dict.fromkeys(entry.text for entry in foremost if entry.index == index))[:_MOST_REASONS]
    batch = () if order.is_free else next((batch for batch in order.batches if index in batch), ())
    suspects = tuple(entry.index for entry in entries)
    return Pick(f"sample {index} {'; it '.join(reasons)}", suspects, batch, is_about_length=entries[0].is_length)


def _own_batch(batch: Batch) -> str:
    if len(batch) == 1:
        return f"sample {batch[0]} is alone in its batch"
    return f"the loader's own batch of {len(batch)} that starts with sample {batch[0]}"


@contextlib.contextmanager
def _progress(total: int | None) -> Iterator[Callable[[int], None]]:
    """Gives a function that is told how many samples have been read. A terminal gets a bar."""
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
