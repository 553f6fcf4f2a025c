"""Have the kernel refuse the writes that no stand-in sees, in a process of fxguard's own.

Landlock (Linux 5.13 and later) needs no privilege, binds compiled code and child processes, and cannot be lifted. It
can only refuse, and it does not cover a file's mode and times, nor truncation before Linux 6.2.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from . import scratch

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, with the same numbers on each architecture
_ASK_VERSION, _PATH_BENEATH, _NO_NEW_PRIVILEGES = 1, 1, 38
_WRITE, _REMOVE_AND_MAKE = 1 << 1, 0b1_1111_1111 << 4
_MOVE, _TRUNCATE = 1 << 13, 1 << 14  # from versions 2 and 3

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
        _is_guarding = _restrict([scratch.process_folder, scratch.SHARED_MEMORY, *caches], ["/dev", "/proc", *files])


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


def _restrict(folders: Sequence[str], existing: Sequence[str]) -> bool:
    """Returns whether the kernel has such a guard. Under `existing`, files may be written and not made or removed."""
    if sys.platform != "linux":
        return False
    libc = ctypes.CDLL(None)
    version = libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)
    if version < 1:
        return False
    on_files = _WRITE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    ruleset = libc.syscall(_CREATE_RULESET, struct.pack("=Q", on_folders), ctypes.c_size_t(8), 0)
    if ruleset < 0:
        return False
    for path, rights in {**dict.fromkeys(folders, on_folders), **dict.fromkeys(existing, on_files)}.items():
        with contextlib.suppress(OSError):  # it is not there
            descriptor = os.open(path, os.O_PATH)
            libc.syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
            os.close(descriptor)
    libc.prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    is_restricted = libc.syscall(_RESTRICT_SELF, ruleset, 0) == 0
    os.close(ruleset)
    return is_restricted
