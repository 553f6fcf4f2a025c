"""Read an IterableDataset as its loader would, since each worker makes its own batches."""

from __future__ import annotations

import pickle
from collections.abc import Generator
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...core import tree
from ...core.wording import counted
from ...isolate import machine
from .child import raise_if_forked
from .samples import LoaderRaised


def batches_of(loader: Any, own_dataset: Any) -> Generator[list[Any], None, None]:
    """Yield each batch as a list of its samples."""
    workers = loader.num_workers
    twin = DataLoader(
        loader.dataset if workers else own_dataset,  # a worker has a copy anyway
        loader.batch_size,
        drop_last=loader.drop_last,
        num_workers=workers,
        collate_fn=_as_bytes if workers else list,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
        timeout=loader.timeout,
        generator=torch.Generator().manual_seed(0),
    )
    count = 0
    try:
        for batch in twin:
            samples = pickle.loads(batch) if workers else batch
            count += len(samples)
            yield samples
    except machine.failures() as error:
        raise_if_forked(error)
        machine.raise_unless_users(error)
        raise LoaderRaised(f"reading the batch after {counted(count, 'sample')}", error) from error


def _as_bytes(samples: list[Any]) -> bytes:
    """Pickle a batch in a worker.

    Each tensor that a worker sends takes a file descriptor, and a view would take all of its base along.
    """
    return pickle.dumps(tree.map_tensors(torch.clone, samples))
