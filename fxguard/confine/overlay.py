"""A view of the file system in which changes go to scratch space.

A changed file lies under its own absolute path in a mirror of the tree. A file that is deleted or renamed is only noted
as such, so that a large checkpoint is never copied for that. Call everything here with confinement suspended.
"""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Iterator
from typing import Any

from .scratch import Scratch, is_device, is_within

LARGEST_COPY = 2**27  # bytes
_MOST_LINKS = 40


class TooLarge(Exception):
    """The content of this file would have to be copied."""


class Overlay:
    """Its methods take paths that `resolve` has given, and raise the errors that the real calls would."""

    def __init__(self, below: Overlay | None, scratch: Scratch) -> None:
        self.below, self.scratch = below, scratch
        self._mirror = ""  # until the first change
        self._origins: dict[str, str | None] = {}  # where a path and all under it lie below; None for nowhere
        self._hollow: set[int] = set()  # the inodes of large files that were appended to, and lack their old content
        self._made: set[str] = set()

    @property
    def has_changes(self) -> bool:
        return bool(self._mirror) or bool(self.below and self.below.has_changes)

    def may_differ(self, path: Any, dir_fd: int | None = None) -> bool:
        """Whether a call that reads this path, as the user's code gave it, may have to be led elsewhere."""
        return bool(self._mirror) or bool(self.below and self.below.may_differ(path, dir_fd))

    def made(self) -> Iterator[str]:
        """The paths that were written or made, here or below."""
        yield from self._made
        yield from self.below.made() if self.below else ()

    def resolve(self, path: str, follows_link: bool = True) -> str:
        """The absolute path with no link in it, by the links of this view."""
        path = self._unmirrored(os.path.join(os.getcwd(), path) if not os.path.isabs(path) else path)
        if is_device(os.path.normpath(path)):
            return os.path.normpath(path)
        done, waiting = _split(path)
        for _ in range(_MOST_LINKS):
            while waiting:
                done = os.path.normpath(os.path.join(done, waiting.pop(0)))
                if (waiting or follows_link) and os.path.islink(self.locate(done)):
                    break
            else:
                return done
            target = os.path.join(os.path.dirname(done), os.readlink(self.locate(done)))
            done, first = _split(self._unmirrored(target))
            waiting = first + waiting
        raise _error(errno.ELOOP)

    def _unmirrored(self, path: str) -> str:
        """A library that was given a file's place in the mirror may go on to use that."""
        if self._mirror and is_within(path, [self._mirror]):
            return path.removeprefix(self._mirror) or os.sep
        return self.below._unmirrored(path) if self.below else path  # noqa: SLF001

    def locate(self, path: str) -> str:
        """Where the file really is. If there is none, nothing is at that place."""
        if not self._mirror:
            return self._locate_below(path)
        own, origin = self.own_place(path), self._origin(path)
        if origin is None:
            return own
        below = self._locate_below(origin)
        is_only_a_way = _is_folder(own) and _is_folder(below)  # it was made to hold a changed file
        return own if os.path.lexists(own) and not is_only_a_way else below

    def for_reading(self, path: str) -> str:
        """As `locate`, for a call that reads the content. Raises TooLarge."""
        place = self.locate(path)
        if self._is_hollow(place):
            raise TooLarge(path)
        return place

    def _is_hollow(self, place: str) -> bool:
        if self._hollow and os.path.isfile(place) and is_within(place, [self._mirror]):
            return os.stat(place).st_ino in self._hollow
        return bool(self.below and self.below._is_hollow(place))  # noqa: SLF001

    def exists(self, path: str) -> bool:
        return os.path.lexists(self.locate(path))

    def changes_folder(self, path: str) -> bool:
        """Whether the folder's entries may differ from the real ones."""
        if self._mirror and (self._origin(path) != path or os.path.lexists(self._mirrored(path))):
            return True
        return bool(self.below and self.below.changes_folder(path))

    def names(self, path: str) -> list[str]:
        """The entries of a folder."""
        self._require_folder(path)
        origin, found = self._origin(path), []
        if origin is not None and os.path.isdir(self._locate_below(origin)):
            found += self.below.names(origin) if self.below else os.listdir(origin)
        if not self._mirror:
            return found
        if os.path.isdir(self.own_place(path)):
            found += os.listdir(self.own_place(path))
        noted = [os.path.basename(other) for other in self._origins if os.path.dirname(other) == path]
        gone = {name for name in noted if not self.exists(os.path.join(path, name))}
        return [name for name in dict.fromkeys(found + noted) if name not in gone]

    def for_writing(self, path: str, keeps_content: bool, reads_content: bool = False) -> str:
        """A place that may be written in place of this file, and that has its content if it is to keep that."""
        if self.scratch.is_writable(path):
            return path
        own = self._prepared(path)
        source = self.for_reading(path) if keeps_content and reads_content else self.locate(path)
        if os.path.lexists(own) or not os.path.lexists(source):
            return own
        if os.path.isdir(source):
            os.mkdir(own)
            return own
        size = os.path.getsize(source) if keeps_content and os.path.isfile(source) else 0
        if size > LARGEST_COPY and reads_content:
            raise TooLarge(path)
        if 0 < size <= LARGEST_COPY:
            shutil.copyfile(source, own)
        else:
            with open(own, "xb") as file:
                file.truncate(size)
            self._hollow.update([os.stat(own).st_ino] if size else [])
        if os.path.isfile(source):
            shutil.copymode(source, own)
        return own

    def for_making(self, path: str) -> str:
        """A place for a file, a folder or a link that must not be there yet."""
        if self.exists(path):
            raise _error(errno.EEXIST)
        return self._prepared(path)

    def remove(self, path: str, is_folder: bool) -> None:
        place = self.locate(path)
        os.lstat(place)
        if _is_folder(place) != is_folder:
            raise _error(errno.ENOTDIR if is_folder else errno.EISDIR)
        if is_folder and self.names(path):
            raise _error(errno.ENOTEMPTY)
        own = self._prepared(path)
        if os.path.lexists(own):
            (shutil.rmtree if is_folder else os.unlink)(own)
        self._origins = {other: origin for other, origin in self._origins.items() if not is_within(other, [path])}
        self._note(path, None)

    def rename(self, old: str, new: str) -> None:
        place = self.locate(old)
        os.lstat(place)
        if old == new:
            return
        if is_within(new, [old]):
            raise _error(errno.EINVAL)
        own = self._prepared(new)
        if self.exists(new):
            self.remove(new, _is_folder(place))
        if self.scratch.is_writable(new):  # nothing lies below there
            self.for_writing(old, keeps_content=True, reads_content=True)
        if os.path.lexists(self._prepared(old)):
            shutil.move(self.own_place(old), own)
        inner = {other: origin for other, origin in self._origins.items() if is_within(other, [old])}
        inner[old] = self._origin(old)
        for other, origin in sorted(inner.items()):  # each folder before what it holds
            self._origins.pop(other, None)
            self._note(new + other.removeprefix(old), origin)
        self._note(old, None)

    def _note(self, path: str, origin: str | None) -> None:
        """Note where a path now lies below. Files that only this view ever had need no note, however many there are."""
        self._origins.pop(path, None)
        places = filter(None, (origin, self._origin(path)))
        if any(os.path.lexists(self._locate_below(place)) for place in places):
            self._origins[path] = origin

    def _prepared(self, path: str) -> str:
        """This view's own place for a path, in a folder that is there."""
        self._require_folder(os.path.dirname(path))
        self._mirror = self._mirror or self.scratch.folder("files")
        own = self.own_place(path)
        os.makedirs(os.path.dirname(own), exist_ok=True)
        self._made.add(path)
        return own

    def _require_folder(self, path: str) -> None:
        if not os.path.isdir(self.locate(path)):
            raise _error(errno.ENOTDIR if self.exists(path) else errno.ENOENT)

    def own_place(self, path: str) -> str:
        """Where this view keeps its own version of a path, whether or not it has one."""
        return path if self.scratch.is_writable(path) else self._mirrored(path)

    def _mirrored(self, path: str) -> str:
        drive, rest = os.path.splitdrive(path)
        return os.path.normpath(os.path.join(self._mirror, drive.strip(":\\"), rest.lstrip(os.sep)))

    def _origin(self, path: str) -> str | None:
        """The path that this one has below."""
        if self._mirror and self.scratch.is_writable(path):
            return None
        folder = path
        while self._origins and folder != os.path.dirname(folder):
            if folder in self._origins:
                origin = self._origins[folder]
                return origin and origin + path.removeprefix(folder)
            folder = os.path.dirname(folder)
        return path

    def _locate_below(self, path: str) -> str:
        return self.below.locate(path) if self.below else path


def _split(path: str) -> tuple[str, list[str]]:
    """The root of an absolute path, and its parts."""
    drive, rest = os.path.splitdrive(path)
    return drive + os.sep, [part for part in rest.replace(os.altsep or os.sep, os.sep).split(os.sep) if part]


def _is_folder(place: str) -> bool:
    return os.path.isdir(place) and not os.path.islink(place)


def _error(number: int) -> OSError:
    return OSError(number, os.strerror(number))
