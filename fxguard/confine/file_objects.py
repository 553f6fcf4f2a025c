"""Find the file objects of this process, which Python keeps no list of."""

from __future__ import annotations

import gc
import io
import os
import sys
import traceback
import weakref
from typing import Any

_FILE_BASE = io.FileIO.__mro__[-2]

_frozen_files: list[weakref.ref[Any]] = []
#: An object that the collector lists unless `gc.freeze` has been called since `_frozen_files` was made.
_marker: object = os.environ


def every_one() -> list[Any]:
    """Also those that `gc.freeze` has hidden, as many jobs call it before they fork a loader's workers."""
    global _frozen_files, _marker
    listed = gc.get_objects()
    if not any(value is _marker for value in listed):  # this search takes a second, so it is made once for each freeze
        reachable = _reachable_from([*listed, sys.modules, *_local_variables()])
        _frozen_files, _marker = [weakref.ref(file) for file in _files_among(reachable)], []
    return _files_among([*listed, *(reference() for reference in _frozen_files)])


def _files_among(objects: list[Any]) -> list[Any]:
    kinds = {kind for kind in set(map(type, objects)) if _FILE_BASE in kind.__mro__}
    return [value for value in objects if type(value) in kinds]


def _reachable_from(roots: list[Any]) -> list[Any]:
    """Every container that the roots lead to. Unfreezing would be quicker, but cannot be undone."""
    seen: dict[int, Any] = {}
    while roots:
        new = {id(value): value for value in filter(gc.is_tracked, roots) if id(value) not in seen}
        seen.update(new)
        roots = gc.get_referents(*new.values())
    return list(seen.values())


def _local_variables() -> list[Any]:
    """The values in the running frames of every thread, which the collector does not list."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    return [value for frame in frames for value in list(frame.f_locals.values())]
