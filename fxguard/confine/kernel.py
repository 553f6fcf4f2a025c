"""Have the kernel refuse the writes that no stand-in sees, in a process of fxguard's own."""

from __future__ import annotations

import contextlib
import functools
import os
import subprocess
import tempfile
from collections.abc import Sequence
from typing import Any

from . import landlock, scratch

_is_guarding = False


def is_guarding() -> bool:
    return _is_guarding


def take_over_process(folder: str, files: Sequence[str] = ()) -> None:
    """From now on this thread, and those that it starts, write only in `folder`, in caches and to these files.

    The caller removes the folder once the process has ended. Call this outside any room, or suspended.
    """
    global _is_guarding
    if scratch.process_folder is None:
        scratch.process_folder = os.path.realpath(folder)
        caches = _usable_caches(scratch.process_folder)  # first, since tempfile probes its folder by writing there
        _keep_temporary_files_in(scratch.process_folder)
        if landlock.version():
            with landlock.ruleset([scratch.process_folder, *caches], files) as rules:
                _is_guarding = landlock.restrict(rules)


def adopt_process(folder: str, is_guarded: bool) -> None:
    """Take note that this process was started with `folder` as its scratch space, and perhaps under the guard."""
    global _is_guarding
    scratch.process_folder, _is_guarding = folder, is_guarded
    _keep_temporary_files_in(folder)


def _usable_caches(folder: str) -> list[str]:
    """Only a folder that is there can be allowed. A missing cache of downloads is made, and a compiler's is moved."""
    usable = [scratch.usual_cache()]
    for variable, cache in scratch.caches().items():
        if variable in scratch.DOWNLOADS or os.path.isdir(cache):
            usable += [] if scratch.is_within(cache, usable) and not os.path.isdir(cache) else [cache]
        else:
            os.environ[variable] = os.path.join(folder, variable.lower())
    for cache in usable:
        with contextlib.suppress(OSError):
            os.makedirs(cache, exist_ok=True)
    return [cache for cache in usable if not scratch.is_within(os.getcwd(), [cache])]


def _keep_temporary_files_in(folder: str) -> None:
    """A compiler needs some. TMPDIR itself stays as it is here, since a cluster's jobs keep their data there."""
    choose, start = vars(tempfile)["_sanitize_params"], subprocess.Popen.__init__

    def choose_folder(prefix: Any, suffix: Any, given: Any) -> Any:
        return choose(prefix, suffix, folder if given is None and not isinstance(prefix or suffix, bytes) else given)

    @functools.wraps(start)
    def start_process(*args: Any, **kwargs: Any) -> None:
        given = kwargs.get("env")
        start(*args, **{**kwargs, "env": {**(os.environ if given is None else given), "TMPDIR": folder}})

    vars(tempfile)["_sanitize_params"] = choose_folder
    subprocess.Popen.__init__ = start_process  # type: ignore[method-assign]
