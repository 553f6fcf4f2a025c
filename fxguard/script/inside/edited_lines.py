"""Note how the script comes to its edited lines, so that an edit is written only if all their callers have run."""

from __future__ import annotations

import os
import sys
from typing import Any

from ...core import private
from ...core.location import Location
from . import stack
from .timeline import Timeline


class EditedLines:
    def __init__(self, timeline: Timeline) -> None:
        from ...source.callers import Observed  # only now, since few dry runs try an edit

        self.account, self.lines = timeline.account, timeline.orders.edited_lines
        self.numbers = {line.line for line in self.lines}
        self.observed = self.account.observed = Observed()

    def note_call(self, function: Any, args: tuple[Any, ...]) -> None:
        frame = stack.direct_caller(sys._getframe())
        if frame is None or frame.f_lineno not in self.numbers:
            return
        line = Location(os.path.realpath(frame.f_code.co_filename), frame.f_lineno)
        if line not in self.lines:
            return
        from ...source.callers import CallEnd

        frames = stack.users_frames(frame)
        for depth, inner in enumerate(frames[:-1]):
            if depth == 0 or frames[depth - 1].f_code.co_name.startswith("<"):  # in a comprehension, or in a lambda
                ends = self.observed.calls.setdefault((line.file, inner.f_code.co_firstlineno), set())
                ends.update(CallEnd.of(each.f_code, each.f_lasti, each.f_lineno) for each in frames[depth + 1 :])
        if private.function_named(function).startswith("squeeze") and args:
            ones = tuple(length == 1 for length in args[0].shape)
            self.account.squeezed.setdefault((line, frame.f_lasti), set()).add(ones)
