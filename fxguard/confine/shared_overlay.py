"""One view of the files for all the processes of a script, so that each reads what the others have written."""

from __future__ import annotations

import contextlib
import fcntl
import mmap
import os
import pickle
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .overlay import Overlay
from .scratch import Scratch

_STAMP_BYTES = 8
_MOST_FOLDERS = 100_000  # whose answer is remembered


class SharedOverlay(Overlay):
    """The mirror is shared as it is. The notes of deleted and renamed files pass through a file beside it.

    A stamp in shared memory changes whenever the view does, so that a process can tell cheaply that it has not.
    """

    def __init__(self, scratch: Scratch, folder: str) -> None:
        super().__init__(None, scratch)
        self._mirror = os.path.join(folder, "files")
        self._notes = Path(folder, "notes")
        os.makedirs(self._mirror, exist_ok=True)
        with open(os.path.join(folder, "stamp"), "a+b") as file:
            file.truncate(_STAMP_BYTES)
            self._stamp = mmap.mmap(file.fileno(), _STAMP_BYTES)
        self._stamp_seen = b""
        self._changer: int | None = None  # the thread that holds the lock
        self._touched: dict[tuple[str, Any], bool] = {}  # by the working directory, and a folder as it was given

    def may_differ(self, path: Any, dir_fd: int | None = None) -> bool:
        """A data set opens a million files in folders that nothing has changed, and those go the direct way."""
        folder, name = os.path.split(os.fsdecode(path))
        if dir_fd is not None or name in ("", ".", ".."):
            return True
        self._catch_up()
        key = os.getcwd(), folder
        if key not in self._touched:
            if len(self._touched) > _MOST_FOLDERS:
                self._touched.clear()
            self._touched[key] = self._is_touched(folder or ".")
        return self._touched.get(key, True) or os.path.islink(path)

    def _is_touched(self, folder: str) -> bool:
        try:
            seen = self.resolve(folder)
        except OSError:
            return True
        return seen != os.path.realpath(folder) or self.changes_folder(seen)

    def resolve(self, path: str, follows_link: bool = True) -> str:
        self._catch_up()
        return super().resolve(path, follows_link)

    def remove(self, path: str, is_folder: bool) -> None:
        with self._changing_notes():
            super().remove(path, is_folder)

    def rename(self, old: str, new: str) -> None:
        with self._changing_notes():
            super().rename(old, new)

    def _prepared(self, path: str) -> str:
        is_new = not os.path.lexists(self.own_place(path))
        own = super()._prepared(path)
        if is_new and own != path:
            self._stamp[:] = os.urandom(_STAMP_BYTES)
        return own

    def _catch_up(self) -> None:
        stamp = self._stamp[:]
        if stamp != self._stamp_seen and self._changer is None:
            self._stamp_seen = stamp
            self._touched = {}
            with contextlib.suppress(FileNotFoundError):
                self._origins = pickle.loads(self._notes.read_bytes())

    @contextlib.contextmanager
    def _changing_notes(self) -> Iterator[None]:
        """Hold the lock of all processes, and hand the changed notes on. A rename may remove, inside this."""
        if self._changer == threading.get_ident():
            yield
            return
        with open(self._notes.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._catch_up()
            self._changer = threading.get_ident()
            try:
                yield
            finally:
                partial = self._notes.with_suffix(".partial")
                partial.write_bytes(pickle.dumps(self._origins))
                partial.replace(self._notes)
                self._changer = None
                self._stamp[:] = os.urandom(_STAMP_BYTES)
