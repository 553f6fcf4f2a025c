"""Keep track of the samples that are most likely to kill a job."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..core import contents, tree

_MOST_TENSORS = 16  # of one sample
_LEAST, _MOST = -1, 1
_PRIORITY = ("nan", "uniform", "length", "whole", "real")  # of the measures
_ORDERED = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8)  # `aminmax` takes these everywhere


class Entry(NamedTuple):
    score: float  # the higher, the more extreme
    index: Any
    text: str


@dataclass
class _Ranking:
    """The most extreme samples by one measure."""

    best: list[Entry] = field(default_factory=list)
    count: int = 0
    lowest: float = math.inf


class _Traits(NamedTuple):
    elements: int
    oddities: int  # tensors that are all one value, or hold NaN


class Extremes:
    def __init__(self, kept: int) -> None:
        """`kept` samples are remembered for each measure."""
        self.kept = kept
        self.traits: dict[Any, _Traits] = {}
        self.bytes = 0
        self._rankings: dict[tuple[tree.Path, str, int], _Ranking] = {}

    def add(self, index: Any, batch: Any) -> bool:
        """Measure a batch of one sample. Returns whether that is among the most extreme so far."""
        is_extreme, elements, oddities = False, 0, 0
        for path, tensor in list(contents.results(batch).items())[:_MOST_TENSORS]:
            if tensor.is_nested or tensor.layout != torch.strided or tensor.is_complex():
                continue
            elements += tensor.numel()
            self.bytes += tensor.numel() * tensor.element_size()
            for measure, sign, value, words in _measures(tensor):
                oddities += measure in ("uniform", "nan")
                ranking = self._rankings.setdefault((path, measure, sign), _Ranking())
                ranking.count += 1
                ranking.lowest = min(ranking.lowest, sign * value)
                if len(ranking.best) < self.kept or sign * value > ranking.best[-1].score:
                    entry = Entry(sign * value, index, words.format(_name(path), value=value, shape=_shape(tensor)))
                    ranking.best = sorted([*ranking.best, entry], key=lambda entry: -entry.score)[: self.kept]
                    is_extreme = True
        self.traits[index] = _Traits(elements, oddities)
        return is_extreme

    def held(self) -> set[Any]:
        return {entry.index for ranking in self._rankings.values() for entry in ranking.best}

    def found(self) -> list[list[Entry]]:
        """For each measure in which samples differ, the most extreme ones. The likeliest to matter come first."""
        rankings = sorted(self._rankings.items(), key=lambda item: _PRIORITY.index(item[0][1]))
        return [r.best for _, r in rankings if r.count < len(self.traits) or r.lowest < r.best[0].score]

    def ordinary(self) -> list[Any]:
        """The samples that are no longer and no odder than most. Failing those, any."""
        if not self.traits:
            return []
        elements = statistics.median_high(traits.elements for traits in self.traits.values())
        oddities = statistics.median_low(traits.oddities for traits in self.traits.values())
        plain = [i for i, traits in self.traits.items() if traits.elements <= elements and traits.oddities <= oddities]
        suspects = {entries[0].index for entries in self.found()}
        unsuspected = [index for index in plain if index not in suspects]
        return unsuspected if len(unsuspected) > 1 else plain or list(self.traits)


def _measures(tensor: torch.Tensor) -> Iterator[tuple[str, int, float, str]]:
    """Each with its direction, its value, and words that take the tensor's name."""
    count = tensor.numel()
    yield "length", _MOST, count, "is the longest: {} has {shape}"
    yield "length", _LEAST, count, "is the shortest: {} has {shape}"
    if not count:
        return
    if count == 1:
        low = high = tensor.item()
    else:
        low, high = (bound.item() for bound in (tensor if tensor.dtype in _ORDERED else tensor.double()).aminmax())
    if math.isnan(low):
        yield "nan", _MOST, 0, "has NaN in {}"
        return
    kind = "real" if tensor.is_floating_point() else "whole"
    if low == high and count > 1:
        yield "uniform", _MOST, high, "has only the value {value:.10g} in {}"
        yield "uniform", _LEAST, low, "has only the value {value:.10g} in {}"
    yield kind, _MOST, high, "has the largest value in {}, {value:.10g}"
    yield kind, _LEAST, low, "has the smallest value in {}, {value:.10g}"


def _name(path: tree.Path) -> str:
    if not path:
        return "the batch"
    return repr(str(path[-1])) if isinstance(path[-1], str) else tree.spell("batch", path)


def _shape(tensor: torch.Tensor) -> str:
    shape = tuple(tensor.shape[1:] if tensor.shape[:1] == (1,) and tensor.dim() > 1 else tensor.shape)
    return f"length {shape[0]}" if len(shape) == 1 else f"shape {shape}"
