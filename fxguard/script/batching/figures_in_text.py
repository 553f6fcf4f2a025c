"""Pick the figures out of what an attempt has printed, each under a place that another attempt's figure shares."""

from __future__ import annotations

import re
from typing import NamedTuple

from ...confine.messages import without_colours
from ...core.location import Location
from ..attempt import Attempt
from .records import PassKey

_NUMBER = re.compile(r"(?<![\w.])-?(?:\d+\.\d*|\.\d+|\d+)(?:e[-+]?\d+)?")
_OF_THE_MACHINE = re.compile(
    r"\d+:\d\d(:\d\d)?([.,]\d+)?|[\d.]+ ?(m?s|secs?|seconds|min|h|[KMG]i?B|\w*/s)\b"
    r"|\b\w*(time|elapsed|took|eta|speed|throughput|fps|latency|mem|memory)(_\w*)?\b\W*[\d.]+",
    re.IGNORECASE,
)
_WORD = re.compile(r"[^\W\d][\w@/-]*")


class FigurePlace(NamedTuple):
    after: PassKey
    line: Location
    words: str  # of the printed line, without its numbers
    occurrence: int
    position: int


class PrintedFigure(NamedTuple):
    text: str
    name: str  # the word before it

    @property
    def value(self) -> float:
        return float(self.text)

    @property
    def last_digit(self) -> float:
        digits, _, exponent = self.text.partition("e")
        return 10.0 ** (int(exponent or 0) - len(digits.partition(".")[2]))


def figures_of(attempt: Attempt) -> dict[FigurePlace, PrintedFigure]:
    """Times, rates and amounts of memory are left out."""
    found: dict[FigurePlace, PrintedFigure] = {}
    for account in attempt.last_job:
        for printed in account.batching.printed:
            text = _OF_THE_MACHINE.sub("", without_colours(printed.text))
            place = FigurePlace(printed.after, printed.line, "".join(_NUMBER.sub("#", text).split()), 0, 0)
            while place in found:
                place = place._replace(occurrence=place.occurrence + 1)
            for position, number in enumerate(_NUMBER.finditer(text)):
                words = _WORD.findall(text[: number.start()])
                found[place._replace(position=position)] = PrintedFigure(number[0], words[-1] if words else "")
    return found
