"""Count the samples that a pass over a loader gives, on all ranks together, without reading any."""

from __future__ import annotations

import copy
from collections.abc import Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from ...contract.loader import Coverage


def of(loader: Any) -> Coverage | None:
    """None unless torch's own batch sampler cuts a known number of samples."""
    batches = getattr(loader, "batch_sampler", None)
    if type(batches) is not BatchSampler:
        return None
    source = loader.dataset if isinstance(loader.dataset, IterableDataset) else batches.sampler
    if not isinstance(source, Sized) or (source is loader.dataset and loader.num_workers > 1) or not len(source):
        return None
    own = len(source) - len(source) % batches.batch_size * batches.drop_last
    if isinstance(source, DistributedSampler):
        samples, ranks = len(source.dataset), source.num_replicas  # type: ignore[arg-type]
        return Coverage(samples, own * ranks, ranks, own < len(source))
    return Coverage(len(source), own)


def with_its_last_batch(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Return a copy of such a loader that drops nothing."""
    twin, batches = copy.copy(loader), copy.copy(loader.batch_sampler)
    vars(batches)["drop_last"] = False
    vars(twin).update(batch_sampler=batches, drop_last=False)
    return twin
