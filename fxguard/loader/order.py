"""Which samples a loader puts in which batch, and so which sizes it yields."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

from torch.utils import data

from ..batches import Epoch, Runs
from ..core.clock import Clock
from ..core.policy import Policy
from ..errors import UsageError, describe
from ..run import settings
from ..sizes import SizeSet
from .copies import Unreadable, own_sampler

Batch = Sequence[Any]  # the indices of its samples
_ALWAYS_READ = 1000  # batches, however late it is
_SHUFFLERS = (data.RandomSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


@dataclass(frozen=True)
class Order:
    sizes: SizeSet
    runs: Runs = ()  # the steps of one epoch; empty if they are unknown, or differ between epochs
    epoch: Epoch | None = None  # if one describes them
    batches: Sequence[Batch] = ()  # some that the loader yields; none if it only shuffles
    population: Sequence[Any] = ()  # the indices of the samples that it yields
    is_free: bool = False  # any sample may meet any other, in any step
    doubt: str = ""  # says how the sizes were chosen, if they are not simply known


def is_loader(value: Any) -> bool:
    return hasattr(value, "batch_sampler") and hasattr(value, "dataset")


def runs_of(sizes: Iterable[int]) -> Runs:
    return tuple((size, len(list(same))) for size, same in itertools.groupby(sizes))


def empty(loader: Any) -> UsageError:
    count = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
    if count and loader.drop_last and count < (loader.batch_size or 0):
        return UsageError(
            f"the loader is empty: drop_last=True drops all of its {count} samples, since batch_size is "
            f"{loader.batch_size}. Pass a loader with a smaller batch_size"
        )
    return UsageError("the loader is empty: pass one that yields at least one batch")


def of_indices(loader: Any, most_batches: int | None, policy: Policy, clock: Clock) -> Order:
    """For a data set that is indexed. Only the first `most_batches` of each epoch count."""
    sampler = loader.batch_sampler
    is_stock = type(sampler) is data.BatchSampler and isinstance(sampler.sampler, Sized)
    if is_stock and not (most_batches and most_batches < len(sampler)):
        epoch = _epoch(loader)
        plain = Order(SizeSet(epoch.steps), epoch.runs, epoch)
        if _shuffles(sampler.sampler) and isinstance(sampler.sampler, (data.RandomSampler, data.DistributedSampler)):
            return replace(plain, population=range(len(loader.dataset)), is_free=True)
        if type(sampler.sampler) is data.SequentialSampler:
            count = sum(size * steps for size, steps in epoch.runs)
            starts = range(0, count, epoch.batch_size)
            batches = [range(start, min(start + epoch.batch_size, count)) for start in starts]
            return replace(plain, batches=batches, population=range(count))
        drawn = _drawn(loader, None, 1, policy, clock)
        return replace(plain, batches=drawn.batches, population=drawn.population, is_free=drawn.is_free)
    return _drawn(loader, most_batches, policy.sampled_epochs, policy, clock)


def _epoch(loader: Any) -> Epoch:
    sampler = loader.batch_sampler
    if not len(sampler):
        raise empty(loader)
    return Epoch(len(sampler.sampler), sampler.batch_size, sampler.drop_last)


def _shuffles(sampler: Any) -> bool:
    """Whether it is one of torch's own that do no more than that. A library may have wrapped it for its ranks."""
    while hasattr(sampler, "batch_sampler") or type(sampler) is data.BatchSampler:
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler.batch_sampler
    if type(sampler) is data.DistributedSampler:
        return sampler.shuffle
    return isinstance(sampler, _SHUFFLERS)


def _drawn(loader: Any, most_batches: int | None, most_epochs: int, policy: Policy, clock: Clock) -> Order:
    """Let a copy of the batch sampler run for some epochs."""
    epochs: list[list[Batch]] = []
    left, has_ended = policy.sampled_indices, True
    with own_sampler(loader.batch_sampler, loader.dataset) as sampler:
        while len(epochs) < most_epochs and left > 0 and has_ended:
            batches, has_ended = _one_epoch(sampler, len(epochs), most_batches, left, clock)
            if not batches or (epochs and not has_ended):  # it may serve for one epoch alone
                has_ended = True
                break
            epochs.append(batches)
            left -= sum(map(len, batches))
    if not epochs:
        raise empty(loader)
    lengths = [[len(batch) for batch in batches] for batches in epochs]
    seen = SizeSet(itertools.chain(*lengths))
    everything = list(itertools.chain(*epochs))
    population = list(dict.fromkeys(itertools.chain(*everything)))
    order = Order(seen, batches=everything, population=population, is_free=_shuffles(loader.batch_sampler))
    if not has_ended and isinstance(loader.batch_sampler, Sized):
        doubt = f"The batch sampler was read for {len(everything):,} batches only, so every smaller size counts too."
        return replace(order, sizes=SizeSet(range(1, seen.last + 1)), doubt=doubt)
    if not has_ended:
        doubt = f"The batch sampler did not end; its sizes are those of its first {len(everything):,} batches."
        return replace(order, sizes=SizeSet(range(seen.first, seen.last + 1)), doubt=doubt)
    if any(sorted(other) != sorted(lengths[0]) for other in lengths):
        doubt = f"The batch sampler's sizes are random; they are the range seen in {len(epochs)} epochs."
        return replace(order, sizes=SizeSet(range(seen.first, seen.last + 1)), doubt=doubt)
    return replace(order, runs=runs_of(lengths[0]) if all(other == lengths[0] for other in lengths) else ())


def _one_epoch(sampler: Any, number: int, most: int | None, indices: int, clock: Clock) -> tuple[list[Batch], bool]:
    """The batches, and whether the epoch ended within so many indices."""
    settings.seed(number)
    batches: list[Batch] = []
    try:
        for part in (sampler, getattr(sampler, "sampler", None)):
            if number and part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(number)
        for batch in itertools.islice(sampler, most):
            batches += [plain] if (plain := [_plain(index) for index in batch]) else []
            indices -= max(len(plain), 1)
            if indices <= 0 or (clock.left <= 0 and len(batches) > _ALWAYS_READ):
                return batches, False
    except Exception as error:
        raise Unreadable(f"its sampler raises {describe(error)}") from error
    return batches, True


def _plain(index: Any) -> Any:
    """Samplers also yield the numbers of numpy and torch, and lists."""
    index = index.tolist() if hasattr(index, "tolist") else index
    return tuple(index) if isinstance(index, list) else index
