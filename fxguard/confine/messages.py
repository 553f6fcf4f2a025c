"""Tell from a message what it is about. Compiled libraries and other programs say it only in words."""

from __future__ import annotations

import re

_MISSING_FILE = re.compile(
    r"FileNotFoundError|no such file|does not exist|not found|cannot be opened"
    r"|(unable to|cannot|can't|failed to|could not) open",
    re.IGNORECASE,
)
_DENIAL = re.compile(
    r"permission denied|operation not permitted|read-only file system"
    r"|readonly database|unable to open database|no write intent",
    re.IGNORECASE,
)


def tells_of_a_missing_file(text: str) -> bool:
    return bool(_MISSING_FILE.search(text))


def tells_of_a_denial(text: str) -> bool:
    """Whether the text may tell of something that the kernel's guard has refused."""
    return bool(_DENIAL.search(text))


def without_colours(text: str) -> str:
    """Return what a program has printed, without the sequences that steer a terminal."""
    return re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
