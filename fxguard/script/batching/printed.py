"""Keep the lines with numbers that a script prints or logs after an evaluation."""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Callable
from typing import Any

from ...core.location import Location
from ..inside import stack
from ..inside.switch import Switch
from ..inside.timeline import Pass, Timeline
from .records import Printed

Function = Callable[..., Any]
_MOST_LINES, _LONGEST_LINE = 64, 400  # after one pass
_MOST_FORMS = 1024
_PROGRESS = re.compile(r"\r|it/s|s/it|%\||━ *\d+/|_step\b")
_DIGITS = re.compile(r"-?\d[\d.,]*(e-?\d+)?")


class PrintedFigures:
    def __init__(self, timeline: Timeline, switch: Switch) -> None:
        self.timeline, self.switch, self.printed = timeline, switch, timeline.account.batching.printed
        self._unfinished = ""  # the start of a line
        self._running: set[tuple[Location, str]] = set()  # what is printed in the midst of a pass is about a batch

    def tap_streams(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError):  # there is none, or it is an object of the script's own
                stream.write = self._tapping(stream.write, lambda text: text)  # type: ignore[method-assign]

    def logging_to_a_file(self, original: Function) -> Function:
        return self._tapping(original, _message)

    def adding_a_scalar(self, original: Function) -> Function:
        return self._tapping(original, _scalar)

    def _tapping(self, original: Function, text_of: Function) -> Function:
        @functools.wraps(original)
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            latest = self.timeline.latest_pass
            if latest and not latest.trains and latest.first_step is not None and self.switch.applies():
                with self.switch.off(), contextlib.suppress(TypeError, ValueError, RuntimeError):  # it is no number
                    self._take(latest, text_of(*args, **kwargs))
            return result

        return tapped

    def _take(self, after: Pass, text: str) -> None:
        *lines, self._unfinished = (self._unfinished[-_LONGEST_LINE:] + text).split("\n")
        place = stack.users_line(sys._getframe()) if lines else None
        if place is None or self.timeline.step.trains:
            return
        place = Location(place.file, place.line)
        for line in (line for line in lines if _DIGITS.search(line) and not _PROGRESS.search(line)):
            form = place, "".join(_DIGITS.sub("", line).split())
            if not after.is_whole or after.runs_ahead:
                self._running.update([form] if len(self._running) < _MOST_FORMS else [])
            elif form not in self._running:
                self._add(Printed((after.lane.name, after.number), place, line[:_LONGEST_LINE]))

    def _add(self, new: Printed) -> None:
        """Of each lane, only the first and the latest pass keep their lines, and any that is being compared."""
        recut = self.timeline.orders.recut
        if recut and new.after not in recut.passes:
            return
        passes = list(dict.fromkeys(each.after for each in self.printed if each.after[0] == new.after[0]))
        if len(passes) > 1 and new.after not in passes:
            self.printed[:] = [each for each in self.printed if each.after != passes[-1]]
        if sum(each.after == new.after for each in self.printed) < _MOST_LINES:
            self.printed.append(new)


def _message(handler: logging.Handler, record: logging.LogRecord) -> str:
    return f"{record.getMessage()}\n"


def _scalar(writer: Any, tag: str, scalar_value: Any, *_: Any, **__: Any) -> str:
    return f"{tag} {float(scalar_value):.6g}\n"
