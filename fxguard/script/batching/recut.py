"""In an attempt whose figures are compared with another's, make the chosen passes with the cuts that were ordered.

Such a pass leaves the generators and the budgets as it found them, so that the training after it is the same in each.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DistributedSampler

from ...isolate import settings
from ..account import Cause, Stop
from ..inside.timeline import Pass, Timeline
from .records import Cuts, Recut

Function = Callable[..., Any]
DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
_OTHER_SEED = 1


def other_sizes(sizes: Sequence[int], keeps_the_last: bool) -> list[int]:
    """Put the short batch first. With none, every other batch hands half of its rows to the next."""
    if sizes[-1] != sizes[0] and not keeps_the_last:
        return list(sizes[::-1])
    moved = list(sizes)
    for first in range(0, len(sizes) - 1 - keeps_the_last, 2):
        half = sizes[first] // 2
        moved[first], moved[first + 1] = sizes[first] - half, sizes[first + 1] + half
    return moved


def _ends_in_a_repeat(sampler: DistributedSampler[Any]) -> bool:
    return (len(sampler) - 1) * sampler.num_replicas + sampler.rank >= len(sampler.dataset)  # type: ignore[arg-type]


class RecutPasses:
    def __init__(self, timeline: Timeline, recut: Recut) -> None:
        self.timeline, self.recut = timeline, recut
        self._current: Pass | None = None
        self._left = set(recut.passes)
        self._undo = contextlib.ExitStack()

    def batches(self, record: Pass, drawn: Iterator[Any], sampler: Any) -> Iterator[Any]:
        """Return the indices of a pass's batches."""
        self._end()
        key = record.lane.name, record.number
        if key not in self.recut.passes:
            return drawn
        usual = list(drawn)
        self._current = record
        self._left.discard(key)
        self._undo.enter_context(settings.generators_restored())
        self._undo.callback(setattr, self.timeline, "work_done", self.timeline.work_done)
        if self.recut.cuts is Cuts.USUAL_WITH_OTHER_DRAWS:
            settings.seed(_OTHER_SEED)
        if self.recut.cuts is Cuts.WITHOUT_REPEATS and _ends_in_a_repeat(sampler):
            return filter(None, [*usual[:-1], usual[-1][:-1]])
        if self.recut.cuts is Cuts.FEWER:
            return iter([list(itertools.chain(*usual[first : first + 2])) for first in range(0, len(usual), 2)])
        if self.recut.cuts is not Cuts.OTHER:
            return iter(usual)
        indices = itertools.chain.from_iterable(usual)
        sizes = other_sizes(list(map(len, usual)), keeps_the_last=key in self.recut.with_their_last_batch)
        return iter([list(itertools.islice(indices, size)) for size in sizes])

    def before_a_backward(self) -> None:
        """Once training goes on after the last of the passes, there is nothing more to see."""
        self._end()
        if not self._left and self.timeline.account.ranks < 2:
            self.timeline.process.halt(Stop(Cause.UNDECIDED, "its figures have been printed"))

    def _end(self) -> None:
        self._current = None
        self._undo.close()

    def before_computing(self, model: nn.Module) -> None:
        if self._current is not None:
            key, sums = (self._current.lane.name, self._current.number), self.timeline.account.batching.weights
            if key not in sums:
                sums[key] = sum(float(weight.detach().abs().sum()) for weight in model.parameters())

    def without_dropout(self, original: Function) -> Function:
        """Its noise would hide the effect of a model that is left in training mode."""

        @functools.wraps(original)
        def dropout(input: Any, *args: Any, **kwargs: Any) -> Any:
            return input if self._current else original(input, *args, **kwargs)

        return dropout
