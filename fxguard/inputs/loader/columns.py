"""Keep the samples with the highest and the lowest id in each column of a table, since each may have its own range."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ...core import tree
from . import measures

MOST_COLUMNS = 512


@dataclass
class _Ends:
    """The highest value of each column, or of its negative, with the sample that has it."""

    values: np.ndarray
    samples: np.ndarray


class Columns:
    def __init__(self) -> None:
        self._ends: dict[tuple[tree.Path, int], _Ends | None] = {}  # None for a field whose width varies

    def add(self, index: Any, path: tree.Path, tensor: torch.Tensor) -> bool:
        """Return whether the sample leads in some column. Ids may be held as floats, beside other features."""
        if not tensor.dim() or not 1 < tensor.shape[-1] <= MOST_COLUMNS or not tensor.numel():
            return False
        if tensor.is_floating_point() and tensor.numel() > tensor.shape[-1]:
            return False
        rows = tensor.detach().cpu().reshape(-1, tensor.shape[-1])
        if len(rows) > 1:  # of whole numbers, so only the ends of each column need be converted
            rows = torch.from_numpy(np.stack([rows.numpy().min(0), rows.numpy().max(0)]))
        values = rows.double().numpy()
        leads = False
        for sign in (measures.MOST, measures.LEAST):
            highest = np.where(values == values.round(), sign * values, -np.inf).max(0)
            if (path, sign) not in self._ends:
                self._ends[path, sign] = _Ends(np.full(len(highest), -np.inf), np.empty(len(highest), object))
            ends = self._ends[path, sign]
            if ends is None or len(ends.values) != len(highest):
                self._ends[path, sign] = None
                continue
            for column in np.flatnonzero(highest > ends.values):
                ends.values[column], ends.samples[column], leads = highest[column], index, True
        return leads

    def leaders(self) -> Iterator[tuple[Any, str]]:
        """Yield each leading sample, with words that say how it leads."""
        for (path, sign), ends in self._ends.items():
            which = "largest" if sign == measures.MOST else "smallest"
            for column in np.flatnonzero(np.isfinite(ends.values)) if ends else ():
                assert ends is not None
                place = f"column {column} of {measures.name(path)}"
                yield ends.samples[column], f"has the {which} value in {place}, {sign * ends.values[column] + 0:.10g}"

    def held(self) -> set[Any]:
        return {index for ends in self._ends.values() if ends for index in ends.samples[np.isfinite(ends.values)]}
