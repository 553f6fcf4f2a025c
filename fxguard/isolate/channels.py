"""What a run gets in place of an object that has something at its other end: a file, a queue, another process."""

from __future__ import annotations

import csv
import gc
import gzip
import io
import mmap
import queue
import sys
import threading
import traceback
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.pool import ThreadPool
from typing import Any

import numpy as np

from .. import confine
from ..confine import open_files
from ..confine.overlay import LARGEST_COPY
from ..core.code import is_users_frame

_PATIENCE = 1.0  # seconds, for a thread of the run's own to fill a queue
_CSV_WRITER, _COMPRESSOR = type(csv.writer(io.StringIO())), type(zlib.compressobj())
# Using one of these acts on something that no copy could stand for.
_CONNECTIONS = (
    "socket", "ssl", "subprocess", "sqlite3", "psycopg", "psycopg2", "duckdb", "_duckdb", "asyncio",
    "multiprocessing.connection", "multiprocessing.managers", "multiprocessing.pool", "multiprocessing.context",
    "multiprocessing.process",
)  # fmt: skip
QUEUES = ("queue", "_queue", "multiprocessing.queues")


def own_version(value: Any, copy: Callable[[Any], Any]) -> Any:
    """Return a run's own version of a file, a queue or the like.

    None if the value is no such object. `copy` gives the run's copy of a part.
    """
    kind, home = type(value), type(value).__module__
    if kind is _CSV_WRITER:  # it holds its file's `write`, and tells no one
        (write,) = [part for part in gc.get_referents(value) if callable(part) and not isinstance(part, type)]
        return csv.writer(_Writing(copy(write)), value.dialect)
    if kind is _COMPRESSOR:
        return value.copy()
    if isinstance(value, ThreadPool):  # confinement follows its tasks
        return value
    if issubclass(kind, io.IOBase):
        return _own_file(value)
    if isinstance(value, queue.Queue) or home in QUEUES:
        return OwnQueue([copy(item) for item in list(getattr(value, "queue", ()))])
    if home == "multiprocessing.sharedctypes" and hasattr(value, "get_obj"):
        shared = value.get_obj()
        return kind(type(shared).from_buffer_copy(shared), threading.RLock())
    if home == "multiprocessing.managers" and kind.__name__ in ("DictProxy", "ListProxy"):
        return value.copy() if kind.__name__ == "DictProxy" else value[:]
    if any(f"{home}.".startswith(f"{package}.") for package in _CONNECTIONS):
        return Withheld(value)
    return None


def is_for_watching(value: Any) -> bool:
    """Whether this is a SimpleQueue that no thread of the user's may be reading, which is the way to see into runs."""
    if type(value) is not queue.SimpleQueue:
        return False
    others = [frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident()]
    return not any(is_users_frame(frame) for innermost in others for frame, _ in traceback.walk_stack(innermost))


class _Writing:
    def __init__(self, write: Callable[[str], Any]) -> None:
        self.write = write


def _own_file(file: Any) -> Any:
    """Return the file object that a run uses in place of this one.

    One that is written to stays itself, since confinement diverts its writes. One that is read is opened again.
    """
    if any(file is stream for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__)):
        return file
    if isinstance(file, (io.StringIO, io.BytesIO)):
        return None
    try:
        if file.closed or open_files.is_diverted(file):
            return file
        if file.writable():  # such as the terminal, a file in scratch space, or the input of another program
            return file if file.seekable() or file.isatty() else Withheld(file)
        own = _opened_again(file)
        own.seek(file.tell())
    except (OSError, ValueError, AttributeError):
        return Withheld(file)
    return own


def _opened_again(file: Any) -> Any:
    """Open a file a second time. Raises ValueError for a kind of file that cannot be."""
    if type(file) is io.TextIOWrapper:
        return io.TextIOWrapper(_opened_again(file.buffer), file.encoding, file.errors)
    if type(file) not in (io.BufferedReader, io.FileIO, gzip.GzipFile) or not isinstance(file.name, str):
        raise ValueError
    return (gzip.open if type(file) is gzip.GzipFile else open)(file.name, "rb")


def own_mapping(array: Any) -> Any:
    """Return a copy of a large array that maps a file, whose pages are read only as they are needed.

    None for any other.
    """
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap) or array.nbytes <= LARGEST_COPY:
        return None
    if root.mode == "c" or not root.filename:  # the file lacks what has been written
        return None
    pages = np.memmap(root.filename, np.uint8, "c", root.offset, root.nbytes)
    start = array.ctypes.data - root.ctypes.data
    return np.ndarray.__new__(type(array), array.shape, array.dtype, pages, start, array.strides)


class OwnQueue(queue.Queue[Any]):
    """It has no limit and is never waited for, since whoever is at the real one's other end knows nothing of it."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        for item in items:
            self.put(item)

    def get(self, block: bool = True, timeout: float | None = None) -> Any:
        if not block or timeout is not None or threading.get_ident() != self.thread:
            return super().get(block, timeout)
        try:
            return super().get(timeout=_PATIENCE)
        except queue.Empty:
            confine.refuse("waits for a queue that another thread or process fills, whose items a check would use up")

    def join(self) -> None:
        pass


class Withheld:
    """In place of an object that can be neither copied nor shared, such as a generator. To use it is refused."""

    __slots__ = ("_kind",)

    def __init__(self, value: Any) -> None:
        self._kind = type(value)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse if callable(getattr(self._kind, name, None)) else self._refuse()

    def _refuse(self, *_: Any, **__: Any) -> Any:
        confine.refuse(f"uses a {self._kind.__name__}, which fxguard cannot copy and must not change")

    def __iter__(self) -> Iterator[Any]:
        return self._refuse()

    __next__ = __enter__ = __exit__ = __getitem__ = __setitem__ = _refuse
