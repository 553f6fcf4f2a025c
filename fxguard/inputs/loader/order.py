"""Which samples a loader puts in which batch, and so which sizes it yields."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils import data

from ...batches import Epoch, Runs, runs_of
from ...core import tree
from ...core.clock import Clock
from ...core.policy import Policy
from ...core.wording import counted
from ...errors import UsageError, describe
from ...isolate import settings
from ...sizes import SizeSet
from .child import raise_if_forked
from .copies import Parts, Unreadable

Batch = Sequence[Any]  # the indices of its samples
_ALWAYS_READ = 1000  # batches, however late it is


@dataclass(frozen=True)
class _Consecutive(Sequence[Batch]):
    """The batches of a loader that does not shuffle. Each is made when it is asked for, since there may be millions."""

    samples: int
    batch_size: int

    def __len__(self) -> int:
        return -(-self.samples // self.batch_size)

    def __getitem__(self, position: Any) -> Any:
        start = range(0, self.samples, self.batch_size)[operator.index(position)]
        return range(start, min(start + self.batch_size, self.samples))


@dataclass(frozen=True)
class Order:
    sizes: SizeSet
    runs: Runs = ()  # the steps of one epoch; empty if they are unknown, or differ between epochs
    epoch: Epoch | None = None  # if one describes them
    batches: Sequence[Batch] = ()  # some that the loader yields; none if it only shuffles
    population: Sequence[Any] = ()  # the indices of the samples that it yields
    is_free: bool = False  # any sample may meet any other, in any step
    is_partial: bool = False  # its sampler was not read to the end of an epoch, so it may yield other samples too
    doubt: str = ""  # says how the sizes were chosen, if they are not simply known

    @property
    def is_sequential(self) -> bool:
        """Whether the samples come one after another, so that each epoch has the same batches."""
        return not self.is_free and isinstance(self.population, range)

    def batch_with(self, index: Any) -> Batch:
        """Return a batch of the loader's that holds this sample, or an empty one if it may be in any."""
        if self.is_free:
            return ()
        if isinstance(self.batches, _Consecutive):
            return self.batches[index // self.batches.batch_size]
        return next((batch for batch in self.batches if index in batch), ())

    def batches_within(self, indices: Collection[Any]) -> Iterator[Batch]:
        """Yield the known batches that hold no samples but these."""
        batches = self.batches
        if isinstance(batches, _Consecutive):
            batches = [batches[position] for position in sorted({index // batches.batch_size for index in indices})]
        return (batch for batch in batches if all(index in indices for index in batch))

    def last_of_each_size(self) -> dict[int, Batch]:
        batches = self.batches
        if isinstance(batches, _Consecutive):
            batches = [batches[position] for position in range(len(batches))[-2:]]
        return {len(batch): batch for batch in batches}


def is_loader(value: Any) -> bool:
    """Lightning Fabric's wrapper counts, which takes over all of a DataLoader's attributes and only moves batches."""
    own = getattr(value, "__dict__", {})
    return isinstance(value, data.DataLoader) or all(name in own for name in ("dataset", "batch_sampler", "collate_fn"))


def refuse_a_wrapper(value: Any) -> None:
    """Raise UsageError for an object that goes through a loader in its own way, as a prefetcher does."""
    if is_loader(value) or not isinstance(value, Iterable) or isinstance(value, torch.Tensor):
        return
    is_a_container = isinstance(value, (list, tuple, dict))
    held = [leaf for _, leaf in tree.leaves(value if is_a_container else getattr(value, "__dict__", {}))]
    if any(map(is_loader, held)) or (not is_a_container and hasattr(value, "dataset") and hasattr(value, "sampler")):
        raise UsageError(
            f"this {type(value).__name__} is no DataLoader, and what it does to its batches cannot be followed: pass "
            "the DataLoader inside it, with a step that does the same, or check the whole script with fxguard dry-run"
        )


def empty(loader: Any, parts: Parts) -> UsageError:
    count = len(parts.dataset) if isinstance(parts.dataset, Sized) else None
    if count and loader.drop_last and count < (loader.batch_size or 0):
        return UsageError(
            f"the loader is empty: drop_last=True drops its {counted(count, 'sample')}, since batch_size is "
            f"{loader.batch_size}. Pass a loader with a smaller batch_size"
        )
    return UsageError("the loader is empty: pass one that yields at least one batch")


def of_indices(loader: Any, parts: Parts, most_batches: int | None, policy: Policy, clock: Clock) -> Order:
    """Return the order of a loader whose data set is indexed. Only the first `most_batches` of each epoch count."""
    sampler = parts.sampler
    is_stock = type(sampler) is data.BatchSampler and isinstance(sampler.sampler, Sized)
    is_whole = is_stock and not (most_batches and most_batches < len(sampler))
    population = _shuffled(sampler, len(parts.dataset) if isinstance(parts.dataset, Sized) else 0)
    if is_whole and (population is not None or type(sampler.sampler) is data.SequentialSampler):
        return _of_epoch(_epoch(loader, parts), population)
    order = _drawn(loader, parts, most_batches, policy, clock)
    if is_whole:  # a sampler's length may be an estimate, so it counts only where the draws agree or fall short of it
        epoch = _epoch(loader, parts)
        if order.runs == epoch.runs or epoch.dataset_size >= policy.sampled_indices:
            order = replace(order, sizes=SizeSet(epoch.steps), runs=epoch.runs, epoch=epoch, doubt="")
    return order if population is None else replace(order, population=population, is_free=True, is_partial=False)


def _of_epoch(epoch: Epoch, shuffled: Sequence[Any] | None) -> Order:
    order = Order(SizeSet(epoch.steps), epoch.runs, epoch)
    if shuffled is not None:
        return replace(order, population=shuffled, is_free=True)
    count = sum(size * steps for size, steps in epoch.runs)
    return replace(order, batches=_Consecutive(count, epoch.batch_size), population=range(count))


def _epoch(loader: Any, parts: Parts) -> Epoch:
    sampler = parts.sampler
    if not len(sampler):
        raise empty(loader, parts)
    return Epoch(len(sampler.sampler), sampler.batch_size, sampler.drop_last)


def _shuffled(sampler: Any, count: int) -> Sequence[Any] | None:
    """Return the samples that one of torch's own shufflers draws from, even inside a library's wrapper. Else None."""
    while hasattr(sampler, "batch_sampler") or type(sampler) is data.BatchSampler:
        sampler = sampler.sampler if type(sampler) is data.BatchSampler else sampler.batch_sampler
    if type(sampler) is data.DistributedSampler:
        return range(count) if sampler.shuffle else None
    if type(sampler) is data.WeightedRandomSampler:
        return sampler.weights.nonzero().flatten().tolist()
    if type(sampler) is data.SubsetRandomSampler:
        return [_plain(index) for index in sampler.indices]
    return range(len(sampler.data_source)) if isinstance(sampler, data.RandomSampler) else None


def _drawn(loader: Any, parts: Parts, most_batches: int | None, policy: Policy, clock: Clock) -> Order:
    """Let the copy of the batch sampler run for some epochs."""
    epochs: list[list[Batch]] = []
    left, has_ended = policy.sampled_indices, True
    while len(epochs) < policy.sampled_epochs and left > 0 and has_ended:
        batches, has_ended = _one_epoch(parts.sampler, len(epochs), most_batches, left, clock)
        if not batches or (epochs and not has_ended):  # it may serve for one epoch alone
            has_ended = True
            break
        epochs.append(batches)
        left -= sum(map(len, batches))
    if not epochs:
        raise empty(loader, parts)
    lengths = [[len(batch) for batch in batches] for batches in epochs]
    seen = SizeSet(itertools.chain(*lengths))
    everything = list(itertools.chain(*epochs))
    population = list(dict.fromkeys(itertools.chain(*everything)))
    order = Order(seen, batches=everything, population=population, is_partial=not has_ended)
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
    """Return an epoch's batches, and whether the epoch ended within so many indices."""
    settings.seed(number)
    batches: list[Batch] = []
    try:
        for part in (sampler, getattr(sampler, "sampler", None)):
            if number and part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(number)
        for batch in itertools.islice(sampler, most):
            if plain := [_plain(index) for index in batch]:
                batches.append(plain)
            indices -= max(len(plain), 1)
            if indices <= 0 or (clock.left <= 0 and len(batches) > _ALWAYS_READ):
                return batches, False
    except Exception as error:
        raise_if_forked(error)
        raise Unreadable(f"its sampler raises {describe(error)}") from error
    return batches, True


def _plain(index: Any) -> Any:
    """Return an index that can be a key. Samplers also yield the numbers of numpy and torch, and lists."""
    index = index.tolist() if hasattr(index, "tolist") else index
    return tuple(index) if isinstance(index, list) else index
