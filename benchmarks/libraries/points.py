"""The points at which a report is held against eager runs."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from .oracle import tensors
from .subject import EXAMPLE_BATCH, Point, Subject

SMALL_BATCHES = (1, 2, 3, 4)
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_head", "num_experts")
MOST_CHANGES = 3  # of the verdict along one line; where it alternates, the first and the last stand for the rest


def own_counts(subject: Subject) -> set[int]:
    """The numbers that a batch size could be mistaken for: channels, heads, kernels and the inputs' lengths."""
    shaped = [*subject.model.parameters(), *tensors(subject.inputs(subject.example))]
    counts = {length for tensor in shaped for length in tensor.shape}
    for module in subject.model.modules():
        counts |= {count for name in HEAD_COUNTS if isinstance(count := getattr(module, name, None), int)}
    return counts


def choose(subject: Subject, verdict: Callable[[Point], str]) -> list[Point]:
    batches = range(1, subject.largest_batch + 1)
    sizes = {*SMALL_BATCHES, *own_counts(subject)}
    points = {Point(batch, subject.length) for batch in batches if batch in sizes}
    points |= _around_changes([Point(batch, subject.length) for batch in batches], verdict)
    if subject.axis:
        first, last = subject.lengths[0], subject.lengths[-1]
        named = {length + step for length in subject.boundaries for step in (-1, 0, 1)}
        points |= {Point(EXAMPLE_BATCH, length) for length in {first, last, *named} if length in subject.lengths}
        points |= {Point(1, first), Point(1, last)}
        points |= {Point(size, size) for size in SMALL_BATCHES if size in subject.lengths and size in batches}
        for batch in (1, EXAMPLE_BATCH):
            points |= _around_changes([Point(batch, length) for length in subject.lengths], verdict)
    return sorted(points)


def _around_changes(line: list[Point], verdict: Callable[[Point], str]) -> set[Point]:
    changes = [pair for pair in itertools.pairwise(line) if verdict(pair[0]) != verdict(pair[1])]
    return {point for pair in changes[: MOST_CHANGES - 1] + changes[-1:] for point in pair}
