"""A class: the batch sizes at which the code takes one path, so that one symbolic run stands for them all."""

from __future__ import annotations

from dataclasses import dataclass

from ...contract.cover import Cover
from ...record.proof import Proof
from ...sizes import SizeSet
from ..ledger import Known


@dataclass(frozen=True)
class SizeClass:
    proof: Proof
    cover: Cover  # the proof's run, for those of its sizes that are asked for and that no earlier class has

    @property
    def on_its_path(self) -> SizeSet:
        """Every size that is known to take this path."""
        return self.proof.points.sizes

    def real_runs(self, known: Known) -> list[Cover]:
        """Return the real runs so far whose sizes take this path."""
        return [cover for cover in known.covers if cover.real and cover.size in self.on_its_path]
