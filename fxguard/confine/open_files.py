"""Divert a room's writes to files that were open before it, such as a log or a file of predictions.

Each such file object gets stand-ins for its methods. In a room they act on a twin: the room's copy of the file, open at
the same position. Swapping the descriptor would be simpler, but would take other threads' writes along.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import shutil
import stat
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

from . import file_objects
from .room import Room
from .stand_ins import replace_method

if sys.platform != "win32":
    import fcntl

_USING = ("write", "writelines", "truncate", "seek", "tell", "read", "readline", "readlines", "readinto", "fileno")
_ENDING = ("flush", "close")
_BUFFERED = (io.BufferedWriter, io.BufferedRandom)
_Key = tuple[int, int, int]  # a descriptor, with its file's device and inode

_found: dict[_Key, weakref.WeakSet[Any]] = {}  # the objects that write to each, as of the last search
_bare: set[_Key] = set()  # those that had no object


def divert_all() -> None:
    """Give the stand-ins to each object that writes to a plain file. The process's standard streams are left alone."""
    keys = _open_for_writing()
    if keys is None or not all(key in _bare or _live(key) for key in keys):
        _search(keys)  # it takes as long as a small check, so it is made only when a file is new
    for key in _found.keys() & (_found.keys() if keys is None else keys):
        files = _live(key)
        for file in sorted(files, key=lambda file: not isinstance(file, io.TextIOBase)):
            _flush(file)  # or a room's flush of an inner layer would divert what the user has written
        for file in files:
            for name in _USING:
                replace_method(file, name, functools.partial(_on_twin, file, key[0], name))
            for name in _ENDING:
                replace_method(file, name, lambda *_: None)


def is_diverted(file: Any) -> bool:
    return "write" in getattr(file, "__dict__", ())


def path_of(descriptor: int) -> str | None:
    """None where the system does not tell."""
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/self/fd/{descriptor}")
    return None


def descriptors() -> list[int]:
    """Those of plain files, apart from the standard streams."""
    return [number for number in map(int, os.listdir("/dev/fd")) if number > 2 and _key(number)]


def _key(descriptor: int) -> _Key | None:
    """None unless it is open, and a plain file."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return (descriptor, status.st_dev, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def _open_for_writing() -> set[_Key] | None:
    """None where descriptors cannot be listed."""
    if sys.platform == "win32" or not os.path.isdir("/dev/fd"):
        return None
    standard = {key[1:] for key in map(_key, (1, 2)) if key}
    keys = set()
    for descriptor in descriptors():
        with contextlib.suppress(OSError):  # another thread has closed it
            key = _key(descriptor)
            if key and key[1:] not in standard and fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                keys.add(key)
    return keys


def _live(key: _Key) -> list[Any]:
    return [file for file in _found.get(key, ()) if _key_of_writer(file) == key]


def _search(keys: set[_Key] | None) -> None:
    """Find the objects that write to these descriptors, or with None to any."""
    _found.clear()
    for file in file_objects.every_one():
        key = _key_of_writer(file)
        if key and (key[0] > 2 if keys is None else key in keys):
            _found.setdefault(key, weakref.WeakSet()).add(file)
    _bare.clear()
    _bare.update((keys or set()) - _found.keys())


def _key_of_writer(file: Any) -> _Key | None:
    if isinstance(file, tempfile.SpooledTemporaryFile):  # asking for its descriptor would move it to the disk
        return None
    try:
        return _key(file.fileno()) if file.writable() else None
    except Exception:  # it is closed, or no real file, and each class says so in its own way
        return None


def _flush(file: Any) -> None:
    """A compressor is left alone, since a flush would change its output."""
    if isinstance(file.buffer if isinstance(file, io.TextIOWrapper) else file, _BUFFERED):
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def _on_twin(file: Any, descriptor: int, name: str, room: Room, _: Any, /, *args: Any, **kwargs: Any) -> Any:
    twin: Any = _twin(room, descriptor, getattr(file, "name", None))
    if isinstance(file, io.TextIOBase):
        if id(file) not in room.twins:
            room.twins[id(file)] = io.TextIOWrapper(twin, file.encoding, file.errors, "", write_through=True)
        twin = room.twins[id(file)]
    return getattr(twin, name)(*args, **kwargs)


def through_descriptor(room: Room, original: Callable[..., Any], descriptor: int, /, *args: Any) -> Any:
    """In place of `os.write` and its like."""
    key = _key(descriptor) if descriptor > 2 else None
    is_users = key in _found or key in _bare
    return original(_twin(room, descriptor, None).fileno() if is_users else descriptor, *args)


def _twin(room: Room, descriptor: int, name: Any) -> io.FileIO:
    if descriptor in room.twins:
        return room.twins[descriptor]
    path = path_of(descriptor) or name
    if isinstance(path, str) and os.path.isfile(path) and not room.scratch.is_writable(path):
        place = room.files.for_writing(room.files.resolve(path), keeps_content=True)
    else:  # it has no name, as a temporary file may not
        place = os.path.join(room.scratch.folder("nameless"), str(descriptor))
        with contextlib.suppress(OSError):
            shutil.copyfile(f"/proc/self/fd/{descriptor}", place)
    appends = sys.platform != "win32" and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND
    twin = io.FileIO(os.open(place, os.O_RDWR | os.O_CREAT | appends), "r+")
    twin.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
    room.twins[descriptor] = room.cleanup.enter_context(twin)
    return twin
