"""Linux's Landlock, by which the kernel refuses writes, TCP connections and signals.

It needs no privilege, binds compiled code and child processes, and cannot be lifted. It can only refuse. It came with
Linux 5.13, and covers truncation from 6.2, TCP from 6.7 and signals from 6.12. It never covers a file's mode and times.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence

from .scratch import SHARED_MEMORY

WITH_MOVES, WITH_TRUNCATION, WITH_TCP, WITH_SIGNALS = 2, 3, 4, 6  # the versions that brought each

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # system calls, with the same numbers on each architecture
_ASK_VERSION, _PATH_BENEATH, _NET_PORT, _NO_NEW_PRIVILEGES = 1, 1, 2, 38
_WRITE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14
_CONNECT = 1 << 1
_OUTSIDE_SIGNALS = 1 << 1


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """Return the version of the kernel's Landlock, or 0 if it has none."""
    if sys.platform != "linux":
        return 0
    return max(_libc().syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION), 0)


@contextlib.contextmanager
def ruleset(
    folders: Sequence[str],
    files: Sequence[str] = (),
    ports: Iterable[int] | None = None,
    keeps_signals_in: bool = False,
) -> Iterator[int]:
    """Yield the descriptor of rules that allow writes only in these folders, to these files and to devices.

    If `ports` is given, TCP connects to those alone. What this kernel's version does not cover stays allowed.
    """
    known = version()
    on_files = _WRITE | (_TRUNCATE if known >= WITH_TRUNCATION else 0)
    on_folders = on_files | _REMOVE_AND_MAKE | (_MOVE if known >= WITH_MOVES else 0)
    on_ports = _CONNECT if ports is not None and known >= WITH_TCP else 0
    scopes = _OUTSIDE_SIGNALS if keeps_signals_in and known >= WITH_SIGNALS else 0
    handled = struct.pack("=QQQ", on_folders, on_ports, scopes)
    rules = _libc().syscall(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    if rules < 0:
        raise OSError(ctypes.get_errno(), "the kernel's guard cannot be set up")
    try:
        for folder in (*folders, SHARED_MEMORY):  # a loader's workers need that one
            _allow(rules, folder, on_folders)
        for file in ("/dev", "/proc", *files):
            _allow(rules, file, on_files)
        for port in (ports or ()) if on_ports else ():
            _libc().syscall(_ADD_RULE, rules, _NET_PORT, struct.pack("=QQ", on_ports, port), 0)
        yield rules
    finally:
        os.close(rules)


def _allow(rules: int, path: str, rights: int) -> None:
    with contextlib.suppress(OSError):  # it is not there
        descriptor = os.open(path, os.O_PATH)
        _libc().syscall(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)


def restrict(rules: int) -> bool:
    """Bind this thread, and whatever it starts, by the rules. Returns whether the kernel has agreed."""
    _libc().prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    return _libc().syscall(_RESTRICT_SELF, rules, 0) == 0
