"""What is known of a loader apart from any model: how many samples it gives, and how many rows its batches have."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..core.location import Location
from ..core.wording import counted

#: A smaller share of an evaluation's samples moves an accuracy by less than half a point.
LEAST_SHARE = 0.005


class Coverage(NamedTuple):
    """One pass, over all ranks."""

    samples: int  # that it is meant to go through
    given: int  # in its batches, with any repeats
    ranks: int = 1
    drops_batches: bool = True  # the loader has `drop_last`, and not only its sampler

    @property
    def matters(self) -> bool:
        return abs(self.given - self.samples) >= max(LEAST_SHARE * self.samples, 1)

    @property
    def message(self) -> str:
        count = abs(self.given - self.samples)
        share = f"{count:,} of its {self.samples:,} samples ({count / self.samples:.1%})"
        if not self.given:
            return f"Evaluation has no batch, and leaves out its {counted(self.samples, 'sample')}"
        if self.given < self.samples:
            return f"Evaluation leaves out {share}"
        return f"Evaluation on {self.ranks} ranks counts {share} twice"

    @property
    def suggestion(self) -> str:
        if self.given < self.samples and self.drops_batches:
            return "give this loader drop_last=False"
        return "share the samples out with no padding, as sampler=range(rank, len(dataset), world_size) does"


class OddBatch(NamedTuple):
    """A batch in which a field does not have the rows that it has for each sample at other sizes."""

    samples: int
    field: str
    rows: int
    rows_per_sample: int

    @property
    def message(self) -> str:
        rows = counted(self.rows, "row")
        return f"The collate function gives {self.field} {rows} in place of {self.samples * self.rows_per_sample:,}"

    @property
    def suggestion(self) -> str:
        return "stack the samples, and name the axis of any squeeze or view, so that axis 0 stays the batch"


@dataclass(frozen=True)
class LoaderFacts:
    coverage: Coverage | None = None
    odd_batches: tuple[OddBatch, ...] = ()
    line: Location | None = None  # that has passed the loader in
    collate: Location | None = None

    @property
    def has_no_batch(self) -> bool:
        return self.coverage is not None and not self.coverage.given
