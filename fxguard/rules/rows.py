"""Call an op on some of its rows, and put the pieces together again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import runtime, tree
from .arguments import Key, call_with


@dataclass(frozen=True)
class Rows:
    """Where the rows lie in a call's arguments and results."""

    axes: dict[Key, int]
    results: tuple[int, ...] = (0,)  # the row axis of each result
    counts: tuple[Key, ...] = ()  # arguments that give the number of rows
    multiples: dict[Key, int] = field(default_factory=dict)  # arguments with several entries for each row

    def count(self, given: dict[Any, Any]) -> Any:
        key = next(iter(self.axes))
        return given[key].shape[self.axes[key]]

    def piece(self, given: dict[Any, Any], start: Any, length: Any) -> dict[Any, Any]:
        result = dict(given)
        for key, axis in self.axes.items():
            if given.get(key) is not None:
                multiple = self.multiples.get(key, 1)
                part = given[key].narrow(axis, start * multiple, length * multiple)
                # A copy, since kernels may want contiguous memory or write to their input.
                result[key] = part.clone(memory_format=torch.contiguous_format if axis else torch.preserve_format)
        for key in self.counts:
            result[key] = length
        return result

    def join(self, pieces: Sequence[Any]) -> Any:
        if isinstance(pieces[0], torch.Tensor):
            return torch.cat(list(pieces), self.results[0])
        joined = [
            torch.cat([piece[i] for piece in pieces], self.results[i]) if isinstance(item, torch.Tensor) else item
            for i, item in enumerate(pieces[0])
        ]
        return tuple(joined) if type(pieces[0]) is tuple else tree.rebuild(pieces[0], list(enumerate(joined)))

    def resized(self, result: Any, change: Any) -> Any:
        """The result with `change(tensor, axis)` applied to each tensor."""
        if isinstance(result, torch.Tensor):
            return change(result, self.results[0])
        items = [
            change(item, self.results[i]) if isinstance(item, torch.Tensor) else item for i, item in enumerate(result)
        ]
        return tuple(items) if type(result) is tuple else tree.rebuild(result, list(enumerate(items)))

    def under(self, limit: Any, call: Any, given: dict[Any, Any]) -> Any:
        """Call in equal pieces of at most `limit` rows."""
        rows = self.count(given)
        if not torch.compiler.is_compiling() and isinstance(rows, torch.SymInt) and runtime.faking():
            # In a sweep the largest piece speaks for all, and counting them would cost a run for each count.
            result = call_with(call, self.piece(given, 0, limit))
            return self.resized(
                result,
                lambda t, axis: t.new_empty(*t.shape[:axis], rows * (t.shape[axis] // limit), *t.shape[axis + 1 :]),
            )
        count = 2  # a power of two, so that a compiled model needs few versions
        while rows > count * limit:
            count *= 2
        edges = [rows * i // count for i in range(count + 1)]
        return self.join(
            [
                call_with(call, self.piece(given, edges[i], edges[i + 1] - edges[i]))
                for i in range(count)
                if edges[i + 1] > edges[i]
            ]
        )

    def one_by_one(self, call: Any, given: dict[Any, Any], copies: int = 1) -> Any:
        """For references: each row in a call of its own. It shares no code with `piece` and `join`."""
        results = []
        for row in range(given[next(iter(self.axes))].size(next(iter(self.axes.values())))):
            one = {}
            for key, axis in self.axes.items():
                block = given[key].unflatten(axis, (-1, self.multiples.get(key, 1))).select(axis, row)
                one[key] = torch.cat([block] * copies, axis)
            results.append(call_with(call, {**given, **one, **dict.fromkeys(self.counts, copies)}))
        axes = iter(self.results)
        columns = iter(zip(*([leaf for _, leaf in tree.leaves(result)] for result in results), strict=True))

        def gather(_: Any, first: Any) -> Any:
            axis, column = next(axes), next(columns)
            return (
                torch.cat([t.chunk(copies, axis)[0] for t in column], axis)
                if isinstance(first, torch.Tensor)
                else first
            )

        return tree.map_leaves(gather, results[0])
