"""The errors that fxguard raises itself."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class UsageError(ValueError):
    """An argument cannot be used. The message names the cause and what to pass instead."""


class UsageTypeError(UsageError, TypeError):
    """An argument has the wrong type."""


class ExampleRejected(UsageError):
    """The model raises on the example itself."""


class PatchError(RuntimeError):
    """A repair no longer matches the code that it was made for."""


def describe(error: BaseException) -> str:
    """The error's type and the first line of its text."""
    lines = str(error).strip().splitlines()
    text = lines[0] if lines else ""
    if len(text) > 400:
        text = text[:397] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def unknown_key(key: object, known: Iterable[str]) -> str:
    (nearest,) = difflib.get_close_matches(str(key).lower(), list(known), n=1, cutoff=0)
    return f"unknown key {key!r}: the nearest is {nearest!r}"
