"""Notice a line of the loop's that first adds to the graph, or runs a backward, in a replayed step.

A term of the loss that begins in epoch 8 has only met replayed results, whose backward cannot fail. So a later step in
which the line runs is computed.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

from . import stack
from .timeline import Timeline

_MOST_GUESSES = 3  # at the step in which a line will run again


class NewLines:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._settled: set[Any] = set()
        self._steps: dict[Any, list[int]] = {}  # in which each of the other lines has run

    def note(self, frame: FrameType | None) -> None:
        """`frame` is the user's that has made the call, if one has."""
        if frame is None or (site := (id(frame.f_code), frame.f_lasti)) in self._settled:
            return
        step, earlier = self.timeline.step, self._steps.setdefault(site, [])
        if not step.has_replayed or len(earlier) >= _MOST_GUESSES:
            self._settled.add(site)
        elif step.number not in earlier:
            period = step.number - earlier[-1] if earlier else 1  # some run only in every n-th step
            earlier.append(step.number)
            line = stack.users_line(frame)
            self.timeline.compute_later(period, f"{line} has first run in step {earlier[0] + 1:,}, which was replayed")
