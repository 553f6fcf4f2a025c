"""Part a forked child from what it still shares with its parent: file positions and shared memory. For Linux."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
from pathlib import Path

from . import lineage, open_files, scratch

_FIXED, _NO_RESERVE = 0x10, 0x4000  # flags that Python's mmap does not name
_ANONYMOUS = "/dev/zero"  # how the kernel lists shared memory that has no file


def part_from_parent() -> None:
    lineage.die_with_parent()
    descriptors = open_files.descriptors()
    _make_mappings_private({os.fstat(descriptor).st_ino: descriptor for descriptor in descriptors})
    for descriptor in descriptors:
        with contextlib.suppress(OSError):  # it may be open for writing alone, and then has no position to disturb
            _reopen_for_reading(descriptor)


def _reopen_for_reading(descriptor: int) -> None:
    """Python's writes go to a twin. Those of compiled code now fail."""
    own = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
    os.lseek(own, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(own, descriptor, inheritable=False)
    os.close(own)


def _make_mappings_private(by_inode: dict[int, int]) -> None:
    """Such as a tensor after `share_memory_`, a `multiprocessing.Array` or a writable `np.memmap`."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, rights, offset, _, inode, *name = os.fsdecode(line).split(maxsplit=5)
        path = "".join(name)
        is_memory = path.startswith(_ANONYMOUS) or (path.startswith("/") and not scratch.is_device(path))
        if rights != "rw-s" or not is_memory:
            continue
        start, end = (int(address, 16) for address in span.split("-"))
        source = f"/proc/self/fd/{by_inode[int(inode)]}" if int(inode) in by_inode else path
        if os.path.isfile(source):  # its pages are copied only when they are written to
            with open(source, "rb") as file:
                _map_at(start, end - start, mmap.MAP_PRIVATE, file.fileno(), int(offset, 16))
        else:
            content = ctypes.create_string_buffer(end - start)
            ctypes.memmove(content, start, end - start)
            _map_at(start, end - start, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
            ctypes.memmove(start, content, end - start)


def _map_at(address: int, length: int, flags: int, descriptor: int, offset: int) -> None:
    call = ctypes.CDLL(None, use_errno=True).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    flags |= _FIXED | _NO_RESERVE
    if call(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "shared memory cannot be made private")
