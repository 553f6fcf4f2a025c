"""What Python's own file calls do in a room: they work on the room's view of the files."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import stat
from collections.abc import Callable, Iterator
from typing import Any

from . import callers, open_files, scratch
from .overlay import TooLarge
from .room import Room, inside
from .stand_ins import Replacement

Call = Callable[..., Any]
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def is_path(value: Any) -> bool:
    return isinstance(value, (str, bytes, os.PathLike)) and bool(os.fspath(value))


def resolved(room: Room, path: Any, dir_fd: int | None = None, follows_link: bool = True) -> str:
    """The path in the room's view, for the arguments of a call."""
    folder = "" if dir_fd is None else room.opened.get(dir_fd) or open_files.path_of(dir_fd) or ""
    return room.files.resolve(os.path.join(folder, os.fsdecode(path)), follows_link)


@contextlib.contextmanager
def naming(room: Room, path: Any) -> Iterator[None]:
    """An error names the path that the user's code gave, and not its place in scratch space.

    A file that is too large to copy is refused.
    """
    try:
        yield
    except TooLarge as error:
        room.refuse(f"changes and reads {error}, which is too large to copy for each run")
    except OSError as error:
        if error.errno is not None:
            error.filename = os.fspath(path)
        raise


def _open(room: Room, original: Call, file: Any, *args: Any, **kwargs: Any) -> Any:
    """By an opener, so that the file keeps its `name`."""
    own = args[6] if len(args) > 6 else kwargs.get("opener")

    def opener(path: Any, flags: int) -> int:
        with inside(room):
            return own(path, flags) if own else os.open(path, flags, 0o666)

    return original(file, *args[:6], **{**kwargs, "opener": opener})


def _open_descriptor(
    room: Room, original: Call, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
) -> int:
    writes = bool(flags & WRITING)
    if not is_path(path) or (callers.may_really_write() if writes else not room.files.may_differ(path, dir_fd)):
        descriptor = original(path, flags, mode, dir_fd=dir_fd)
        room.opened.pop(descriptor, None)
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            room.opened[descriptor] = resolved(room, path, dir_fd)
        return descriptor
    is_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
    with naming(room, path):
        seen = resolved(room, path, dir_fd, follows_link=not (is_new or flags & getattr(os, "O_NOFOLLOW", 0)))
        if not writes:
            place = room.files.for_reading(seen)
        elif is_new:
            place = room.files.for_making(seen)
        else:
            place = room.files.for_writing(seen, not flags & os.O_TRUNC, reads_content=not flags & os.O_WRONLY)
        descriptor = original(place, flags, mode)
    room.opened[descriptor] = seen
    return descriptor


def _looking(follows_link: bool) -> Replacement:
    def look(room: Room, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not is_path(path) or not room.files.may_differ(path, kwargs.get("dir_fd")):
            return original(path, *args, **kwargs)
        with naming(room, path):
            seen = resolved(room, path, kwargs.pop("dir_fd", None), kwargs.get("follow_symlinks", follows_link))
            return original(room.files.locate(seen), *args, **kwargs)

    return look


def _changing(replacement: Replacement) -> Replacement:
    """For a call that changes what is at its first argument."""

    def change(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
        if not args:
            args = tuple(kwargs.pop(name) for name in ("path", "src") if name in kwargs)
        if not args or not is_path(args[0]) or callers.may_really_write():
            return original(*args, **kwargs)
        with naming(room, args[0]):
            return replacement(room, original, *args, **kwargs)

    return change


def _alter(room: Room, original: Call, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
    """Such as a file's mode, times or length."""
    seen = resolved(room, path, dir_fd, kwargs.get("follow_symlinks", not original.__name__.startswith("l")))
    return original(room.files.for_writing(seen, keeps_content=True), *args, **kwargs)


def _make(room: Room, original: Call, path: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> Any:
    return original(room.files.for_making(resolved(room, path, dir_fd, follows_link=False)), *args, **kwargs)


def _remove(room: Room, original: Call, path: Any, *, dir_fd: Any = None) -> None:
    room.files.remove(resolved(room, path, dir_fd, follows_link=False), is_folder=original.__name__ == "rmdir")


def _rename(room: Room, _: Call, src: Any, dst: Any, *, src_dir_fd: Any = None, dst_dir_fd: Any = None) -> None:
    room.files.rename(resolved(room, src, src_dir_fd, False), resolved(room, dst, dst_dir_fd, False))


def _symlink(room: Room, original: Call, src: Any, dst: Any, *args: Any, dir_fd: Any = None, **kwargs: Any) -> None:
    original(src, room.files.for_making(resolved(room, dst, dir_fd, follows_link=False)), *args, **kwargs)


def _link(room: Room, original: Call, src: Any, dst: Any, **options: Any) -> None:
    """The link is to a copy, since a write through it would reach the real file."""
    copy = room.files.for_writing(resolved(room, src, options.get("src_dir_fd")), keeps_content=True)
    original(copy, room.files.for_making(resolved(room, dst, options.get("dst_dir_fd"), follows_link=False)))


def _chdir(room: Room, original: Call, path: Any) -> None:
    room.leaving.callback(original, os.getcwd())
    with naming(room, path) if is_path(path) else contextlib.nullcontext():
        original(room.files.locate(resolved(room, path)) if is_path(path) else path)


def _changed_folder(room: Room, path: Any) -> str | None:
    """The folder in the room's view, if its entries may differ from the real ones."""
    if not room.files.has_changes:
        return None
    seen = resolved(room, ".", path) if isinstance(path, int) else resolved(room, path or ".")
    takes_the_real_way = isinstance(path, int) or os.path.realpath(os.fsdecode(path or ".")) == seen
    return None if takes_the_real_way and not room.files.changes_folder(seen) else seen


def _listdir(room: Room, original: Call, path: Any = None) -> list[Any]:
    folder = _changed_folder(room, path)
    if folder is None:
        return original(path)
    with naming(room, path if is_path(path) else "."):
        names = room.files.names(folder)
    return list(map(os.fsencode, names)) if isinstance(path, bytes) else names


def _scandir(room: Room, original: Call, path: Any = None) -> Any:
    folder = _changed_folder(room, path)
    if folder is None:
        return original(path)
    given = "" if isinstance(path, int) else os.fspath(path or ".")
    return _Entries(_Entry(given, folder, name) for name in _listdir(room, original, path))


class _Entries(contextlib.AbstractContextManager["_Entries"]):
    """In place of what `os.scandir` returns."""

    def __init__(self, entries: Iterator[_Entry]) -> None:
        self.entries = entries

    def __iter__(self) -> _Entries:
        return self

    def __next__(self) -> _Entry:
        return next(self.entries)

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.entries = iter(())


class _Entry:
    """In place of an `os.DirEntry`. Its questions go through the stand-ins."""

    def __init__(self, given: Any, folder: str, name: Any) -> None:
        self.name, self.path = name, os.path.join(given, name)
        self._whole = os.path.join(folder, os.fsdecode(name))

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._whole, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self._whole).st_ino

    def is_symlink(self) -> bool:
        return os.path.islink(self._whole)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self._whole) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self._whole) and (follow_symlinks or not self.is_symlink())


def _temporary_place(room: Room, original: Call, prefix: Any, suffix: Any, folder: Any) -> Any:
    """A temporary file lies in scratch space under its real name, where compiled code finds it too."""
    if folder is None and not isinstance(prefix or suffix, bytes) and not callers.may_really_write():
        folder = scratch.process_folder or room.scratch.folder("temporary")
    return original(prefix, suffix, folder)


def _close_temporary(room: Room, original: Call, closer: Any) -> None:
    """It has the real `os.unlink` as a default."""
    options = {"unlink": os.unlink} if _takes_unlink(original) else {}
    with inside(room):
        original(closer, **options)


@functools.cache
def _takes_unlink(method: Call) -> bool:
    return "unlink" in inspect.signature(method).parameters


REPLACEMENTS: dict[str, Replacement] = {
    "builtins:open": _open,
    "io:open": _open,
    "os:open": _open_descriptor,
    "os:stat|access|statvfs|getxattr|listxattr": _looking(follows_link=True),
    "os:lstat|readlink": _looking(follows_link=False),
    "os:l?chmod|l?chown|utime|truncate|setxattr|removexattr": _changing(_alter),
    "os:mkdir|mkfifo": _changing(_make),
    "os:remove|unlink|rmdir": _changing(_remove),
    "os:rename|replace": _changing(_rename),
    "os:symlink": _changing(_symlink),
    "os:link": _changing(_link),
    "os:chdir": _chdir,
    "os:listdir": _listdir,
    "os:scandir": _scandir,
    "os:p?writev?|ftruncate": open_files.through_descriptor,
    "tempfile:_sanitize_params": _temporary_place,
    "tempfile:_TemporaryFileCloser/close|cleanup": _close_temporary,
}
