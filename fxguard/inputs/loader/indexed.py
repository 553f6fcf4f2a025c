"""Read the samples of a data set that is indexed, and measure each, until all are read or the budget ends."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import default_collate

from ...core.policy import MIB
from ...core.progress import decisions
from ...core.shortcuts import TURNED_OFF, Declined, Shortcut
from ...isolate import settings
from .blocks import rows_that_stand_out
from .budget import ReadingBudget
from .child import Tell
from .extremes import Extremes
from .samples import Fetcher, LoaderRaised

_BLOCK_ROWS, _BLOCK_BYTES = 4096, 16 * MIB


def reading_order(population: Sequence[Any], drawn: int) -> Iterator[Any]:
    """Yield every sample once: both ends, where sorted data has its extremes, then a seeded draw, then the rest.

    So reading may stop anywhere, and has then seen all parts of the data.
    """
    count = len(population)
    first = dict.fromkeys((0, count - 1, *random.Random(0).sample(range(count), min(drawn, count))))
    rest = (position for position in range(count) if position not in first)
    return (population[position] for position in itertools.chain(first, rest))


class IndexedReading:
    """Lives in a `Reader`. After `read`, its fields have what was found."""

    def __init__(self, fetcher: Fetcher, budget: ReadingBudget, tell: Tell) -> None:
        self.fetcher, self.budget, self.tell, self.policy = fetcher, budget, tell, budget.policy
        self.extremes = Extremes(self.policy.small_batch)
        self.broken: list[tuple[tuple[Any, ...], LoaderRaised]] = []
        self._model: Any = None  # the last sample that was measured as a typical one

    def read(self, indices: Iterator[Any]) -> None:
        settings.seed()
        self._read_one_by_one(itertools.islice(indices, self.policy.samples_before_blocks))
        declined = self._why_not_in_blocks()
        while not declined and not self.budget.has_ended and (block := self._next_block(indices)):
            declined = self._measure_block(block)
        if declined:
            decisions.debug("reading in blocks declines: %s", declined.reason)
            self._read_one_by_one(indices)

    def _why_not_in_blocks(self) -> Declined | None:
        if Shortcut.SCREENED_SAMPLES not in self.policy.shortcuts:
            return TURNED_OFF
        if self.fetcher.collate is not default_collate or self.fetcher.samples.makes_batches:
            return Declined("the loader makes its batches in a way of its own")
        if len(self.extremes.shapes) != 1:
            return Declined("the first samples differ in their shapes")
        return None

    def _read_one_by_one(self, indices: Iterator[Any]) -> None:
        for index, sample in self._readable(indices):
            self._measure(index, sample, is_typical=True)
            self.budget.spend(self.extremes.last_bytes)

    def _next_block(self, indices: Iterator[Any]) -> list[tuple[Any, Any]]:
        row_bytes, block = self.extremes.last_bytes, []
        rows = min(_BLOCK_ROWS, _BLOCK_BYTES // max(row_bytes, 1) + 1)
        for entry in itertools.islice(self._readable(indices), rows):
            block.append(entry)
            self.budget.spend(row_bytes, is_a_row=True)
        return block

    def _measure_block(self, block: list[tuple[Any, Any]]) -> Declined | None:
        """Measure the rows that stand out. If the block is no part of a table, measure all, and return the reason."""
        rows = rows_that_stand_out(self._model, [sample for _, sample in block], self.extremes.kept)
        if isinstance(rows, Declined):
            for index, sample in block:
                self._measure(index, sample, is_typical=True)
            return rows
        for row in rows:
            self._measure(*block[row], is_typical=False)
        return None

    def _readable(self, indices: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        """Yield each sample with its index while the budget lasts, and note those that cannot be read."""
        for index in indices:
            if self.budget.samples and self.budget.has_ended:
                return
            self.tell(self.budget.samples)
            try:
                sample = self.fetcher.read(index)
            except LoaderRaised as error:
                self.budget.spend(0)
                if len(self.broken) < self.policy.most_picks:
                    self.broken.append(((index,), error))
            else:
                yield index, sample

    def _measure(self, index: Any, sample: Any, is_typical: bool) -> None:
        """Rank a sample, and keep it if it is extreme, since a random transform would give another next time."""
        samples = self.fetcher.samples
        if self.extremes.add(index, sample, self.fetcher.alone(sample), is_typical):
            samples.kept = {held: samples.kept.get(held, sample) for held in self.extremes.held()}
        if is_typical:
            self._model = sample
