"""The Pythons whose bytecode fxguard can read and edit. On any other it finds faults, and repairs none."""

from __future__ import annotations

import sys

#: `make test-pythons` runs the tests of `calls.py` and `scan.py` on each.
TESTED = ((3, 10), (3, 11), (3, 12), (3, 13), (3, 14), (3, 15))


def why_untested() -> str:
    """Why this interpreter's bytecode must not be edited, or nothing if it may be."""
    major, minor = sys.version_info[:2]
    if sys.implementation.name == "cpython" and (major, minor) in TESTED:
        return ""
    name = "Python" if sys.implementation.name == "cpython" else sys.implementation.name
    newest = ".".join(map(str, TESTED[-1]))
    return (
        f"a repair edits bytecode, and fxguard has not been tested on that of {name} {major}.{minor}: upgrade "
        f"fxguard, or use CPython {newest} or earlier"
    )
