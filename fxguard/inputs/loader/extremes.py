"""Keep track of the samples that are most likely to kill a job."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...core import contents, tree
from . import measures
from .columns import Columns
from .measures import Measure

_MOST_MAKE_UPS = 8
_OUTER = 2  # values at each end
#: The tensors of a batch that holds one sample.
Shapes = tuple[tuple[tree.Path, tuple[int, ...]], ...]


class Extreme(NamedTuple):
    score: float  # the higher, the more extreme
    index: Any
    text: str
    is_length: bool = False


@dataclass
class _Ranking:
    """The most extreme samples by one measure."""

    best: list[Extreme] = field(default_factory=list)
    count: int = 0
    lowest: float = math.inf


class _Traits(NamedTuple):
    elements: int
    oddities: int  # tensors that are all one value, or hold NaN
    make_up: int  # a hash


class Extremes:
    def __init__(self, kept: int) -> None:
        """`kept` samples are remembered for each measure."""
        self.kept = kept
        self.traits: dict[Any, _Traits] = {}
        self.shapes: dict[Shapes, list[Any]] = {}  # with the samples that have them
        self.count = 0  # of the samples that were added
        self.last_bytes = 0  # of the last one
        self._rankings: dict[tuple[int, tree.Path, int, int | None], _Ranking] = {}
        self._outer: dict[tree.Path, dict[int, Any]] = {}  # the outermost whole numbers, each with a sample
        self.columns = Columns()
        self._first_by_make_up: dict[int, Any] = {}
        self._is_held = False  # the sample that is being added

    def add(self, index: Any, sample: Any, batch: Any, is_typical: bool = True) -> bool:
        """Measure one sample, and return whether it is among the most extreme yet.

        `batch` holds the sample alone, or is None if none can. A sample that was chosen for standing out is not
        `is_typical`, and has no say in what is ordinary.
        """
        self._is_held, elements, oddities = False, 0, 0
        self.count, self.last_bytes = self.count + 1, 0
        measured, shapes = sample if batch is None else batch, []
        for path, tensor in itertools.islice(contents.results(measured).items(), measures.MOST_PARTS):
            if tensor.is_nested or tensor.layout != torch.strided or tensor.is_complex():
                continue
            shapes.append((path, tuple(tensor.shape)))
            found = list(measures.of_tensor(tensor))
            self._rank(index, path, tensor, found)
            self._note_outer(index, path, measures.outer_values(tensor))
            self._is_held |= self.columns.add(index, path, tensor)
            elements += tensor.numel()
            oddities += any(measure.kind in (measures.NAN, measures.UNIFORM) for measure in found)
            self.last_bytes += tensor.numel() * tensor.element_size()
        for path, leaf in itertools.islice(tree.leaves(measured), measures.MOST_PARTS):
            if isinstance(leaf, str):  # the step may tokenise it
                self.last_bytes += len(leaf)
                self._rank(index, path[:-1] if batch is not None else path, leaf, measures.of_length(len(leaf)))
        if batch is not None:
            self.shapes.setdefault(tuple(shapes), []).append(index)
        make_up = hash((batch is None, measures.make_up(sample)))
        if len(self._first_by_make_up) < _MOST_MAKE_UPS:
            self._first_by_make_up.setdefault(make_up, index)
        if is_typical:
            self.traits[index] = _Traits(elements, oddities, make_up)
        return self._is_held or self._first_by_make_up.get(make_up) == index

    def _rank(self, index: Any, path: tree.Path, part: torch.Tensor | str, found: Iterable[Measure]) -> None:
        for kind, sign, value, words, axis in found:
            ranking = self._rankings.setdefault((kind, path, sign, axis), _Ranking())
            ranking.count += 1
            ranking.lowest = min(ranking.lowest, sign * value)
            if len(ranking.best) < self.kept or sign * value > ranking.best[-1].score:
                text = words.format(measures.name(path), value=value, shape=measures.shape(part))
                entry = Extreme(sign * value, index, text, kind == measures.LENGTH)
                ranking.best = sorted([*ranking.best, entry], key=lambda entry: -entry.score)[: self.kept]
                self._is_held = True

    def _note_outer(self, index: Any, path: tree.Path, values: set[int]) -> None:
        known = self._outer.setdefault(path, {})
        if values - known.keys():
            merged = {**dict.fromkeys(values, index), **known}
            ordered = sorted(merged)
            self._outer[path] = {value: merged[value] for value in (*ordered[:_OUTER], *ordered[-_OUTER:])}
            self._is_held |= self._outer[path].keys() != known.keys()

    def held(self) -> set[Any]:
        """Return the samples that may yet be picked, which must be kept as they were read."""
        ranked = {entry.index for ranking in self._rankings.values() for entry in ranking.best}
        outer = (known.values() for known in self._outer.values())
        return ranked.union(self._first_by_make_up.values(), self.columns.held(), *outer)

    def found(self) -> list[list[Extreme]]:
        """Return, for each measure in which samples differ, the most extreme. The likeliest to matter come first."""
        usual = self._usual_make_up()
        odd = [index for make_up, index in self._first_by_make_up.items() if make_up != usual]
        found = [[Extreme(0, index, "differs from most in its keys or types, or cannot be collated")] for index in odd]
        rankings = [ranking for _, ranking in sorted(self._rankings.items(), key=lambda item: item[0][0])]
        found += [r.best for r in rankings if r.count < self.count or r.lowest < r.best[0].score]
        for path, known in self._outer.items():
            inner = sorted(known)[1:-1]
            found += [[Extreme(0, known[value], f"has the value {value} in {measures.name(path)}")] for value in inner]
        return found

    def _usual_make_up(self) -> Hashable:
        counts = Counter(traits.make_up for traits in self.traits.values())
        return max(counts, key=counts.__getitem__, default=None)

    def ordinary(self) -> list[Any]:
        """Return the samples that are made up like most, and are no longer and no odder. Failing those, any."""
        usual = self._usual_make_up()
        alike = {index: traits for index, traits in self.traits.items() if traits.make_up == usual}
        if not alike:
            return []
        elements = statistics.median_high(traits.elements for traits in alike.values())
        oddities = statistics.median_low(traits.oddities for traits in alike.values())
        plain = [i for i, traits in alike.items() if traits.elements <= elements and traits.oddities <= oddities]
        suspects = {entries[0].index for entries in self.found()}
        unsuspected = [index for index in plain if index not in suspects]
        return unsuspected if len(unsuspected) > 1 else plain or list(alike)
