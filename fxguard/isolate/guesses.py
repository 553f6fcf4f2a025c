"""Note where a run got a guess in place of the real job's answer. A failure after one may not be the job's."""

from __future__ import annotations

import contextlib
import enum
import re
from collections.abc import Iterator

from .machine import Unanswerable

_ABOUT_SHAPES = re.compile(r"size|shape|dim|length|per channel", re.IGNORECASE)
_ABOUT_VALUES = re.compile(r"out of (bounds|range)|index|TypeError", re.IGNORECASE)


class Effect(enum.Enum):
    """What a wrong guess can change."""

    VALUES = enum.auto()
    VALUES_THAT_MAY_STEER = enum.auto()  # and shapes too, in a run that has read a tensor's value
    SHAPES = enum.auto()


_guesses: list[dict[Effect, str]] = []  # for each run that is under way, its first guess of each reach


@contextlib.contextmanager
def noted() -> Iterator[None]:
    """Collect the guesses of one run."""
    _guesses.append({})
    try:
        yield
    finally:
        _guesses.pop()


def note(what: str, reach: Effect) -> None:
    """Note that the run was given an answer that the real job might not get.

    `what` completes the sentence "The step fails after ...".
    """
    _guesses[-1].setdefault(reach, what)


def require_none(failure: str, is_torchs_error: bool = False, has_read_values: bool = False) -> None:
    """Raise Unanswerable if this run's failure may come from a guess."""
    is_about_shapes = is_torchs_error and _ABOUT_SHAPES.search(failure) and not _ABOUT_VALUES.search(failure)
    for reach, what in _guesses[-1].items():
        reaches_shapes = reach is Effect.SHAPES or (reach is Effect.VALUES_THAT_MAY_STEER and has_read_values)
        if reaches_shapes or not is_about_shapes:
            raise Unanswerable(f"the step fails after {what} ({failure})")
