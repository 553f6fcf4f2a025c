"""One flag for each sample of a data set, which says that it has been read."""

from __future__ import annotations

import hashlib
import mmap
import os

from ... import confine
from ..account import Lane

Flags = bytearray | mmap.mmap


def own_flags(count: int) -> Flags:
    return bytearray(count)


def shared_flags(folder: str, key: object, lane: Lane, count: int) -> Flags:
    """Return the same flags in each rank that asks with this key, in the same pass of its lane."""
    if not count:
        return bytearray()
    name = hashlib.sha256(repr((key, lane.passes, count)).encode()).hexdigest()
    with confine.suspended(), open(os.path.join(folder, f"flags-{name}"), "a+b") as file:
        file.truncate(count)
        return mmap.mmap(file.fileno(), count)
