"""What libraries do in a room, where they open files or connections in compiled code."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from ..core.private_paths import ARCHIVE_WRITER
from . import audit, callers
from .files import Call, is_path, naming, resolved
from .overlay import LARGEST_COPY, TooLarge
from .room import Room, inside
from .stand_ins import Replacement, stand_in_for


def _with_path(position: int, keyword: str, writes: bool) -> Replacement:
    """For a function that takes a path, or an open file, at this position or by this keyword."""

    def call(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
        path = args[position] if position < len(args) else kwargs.get(keyword)
        if is_path(path) and (not callers.may_really_write() if writes else room.files.may_differ(path)):
            with naming(room, path):
                seen = resolved(room, path)
                place = room.files.for_writing(seen, keeps_content=False) if writes else room.files.for_reading(seen)
            if position < len(args):
                args = (*args[:position], place, *args[position + 1 :])
            else:
                kwargs[keyword] = place
        with inside(room):
            return original(*args, **kwargs)

    return call


def _map_array(room: Room, original: Call, cls: type, filename: Any, *args: Any, **kwargs: Any) -> Any:
    """numpy maps a file for writing unless it is told not to. A large one gets private pages in place of a copy."""
    mode = args[1] if len(args) > 1 else kwargs.get("mode", "r+")
    if mode in ("r+", "readwrite") and is_path(filename):
        place = room.files.locate(resolved(room, filename))
        if os.path.isfile(place) and os.path.getsize(place) > LARGEST_COPY:
            args, kwargs = ((args[0], "c", *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "mode": "c"})
    with inside(room):
        return original(cls, filename, *args, **kwargs)


def _connect(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
    if room.is_strict:
        room.refuse(audit.DATABASE)
    with inside(room):
        return original(*args, **kwargs)


def _open_sqlite(room: Room, original: Call, database: Any, *args: Any, **kwargs: Any) -> Any:
    """Where databases are allowed, this opens a copy. A large one is opened so that nothing is written beside it."""
    if not room.is_strict and is_path(database) and database != ":memory:" and not kwargs.get("uri"):
        path = resolved(room, database)
        try:
            for part in (f"{path}-wal", path):
                database = room.files.for_writing(part, keeps_content=True, reads_content=True)
        except TooLarge:
            mode = "mode=ro" if room.files.exists(f"{path}-wal") else "immutable=1"
            database, kwargs = f"{Path(room.files.locate(path)).as_uri()}?{mode}", {**kwargs, "uri": True}
    with inside(room):
        return original(database, *args, **kwargs)


def _open_hdf5(room: Room, original: Call, file: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
    """Data sets often ask to write, and only read. A large file is opened for reading in place of a copy."""
    if is_path(name):
        with naming(room, name):
            path = resolved(room, name)
            try:
                name = room.files.for_reading(path) if mode == "r" else room.files.for_writing(path, mode != "w", True)
            except TooLarge:
                name, mode = room.files.for_reading(path), "r"
    with inside(room):
        original(file, name, mode, *args, **kwargs)


def _choose_opener(room: Room, original: Call, *args: Any) -> Any:
    """numpy's functions for text keep the real `open` in a table."""
    opener = original(*args)
    return stand_in_for(opener) or opener


def _open_lmdb(room: Room, original: Call, path: Any, *args: Any, **kwargs: Any) -> Any:
    """Data sets mostly leave it at its defaults, which write to a lock file."""
    return _connect(room, original, path, *args, **{**kwargs, "readonly": True, "lock": False})


REPLACEMENTS: dict[str, Replacement] = {
    ARCHIVE_WRITER: _with_path(1, "", writes=True),  # for whoever holds the real `torch.save`
    "torch:save": _with_path(1, "f", writes=True),
    "torch:load": _with_path(0, "f", writes=False),
    "torch.serialization:save": _with_path(1, "f", writes=True),
    "torch.serialization:load": _with_path(0, "f", writes=False),
    "torch.jit:ScriptModule/save": _with_path(1, "f", writes=True),
    "torch.jit:RecursiveScriptModule/save": _with_path(1, "f", writes=True),
    "torch.jit:save": _with_path(1, "f", writes=True),
    "torch.jit:load": _with_path(0, "f", writes=False),
    "torch.export:load": _with_path(0, "f", writes=False),
    **{
        f"{module}:{name}": replacement
        for module in ("safetensors", "safetensors.torch", "safetensors.numpy")
        for name, replacement in (
            ("serialize_file", _with_path(1, "filename", writes=True)),
            ("safe_open", _with_path(0, "filename", writes=False)),
        )
    },
    "tokenizers:Tokenizer/save": _with_path(1, "path", writes=True),
    "tokenizers:Tokenizer/from_file": _with_path(0, "path", writes=False),
    "cv2:imwrite": _with_path(0, "filename", writes=True),
    "cv2:imread": _with_path(0, "filename", writes=False),
    "pyarrow:memory_map": _with_path(0, "path", writes=False),
    "pyarrow.parquet:write_table": _with_path(1, "where", writes=True),
    "pyarrow.parquet:read_table": _with_path(0, "source", writes=False),
    "torchvision.io.image:write_file": _with_path(0, "filename", writes=True),
    "torchvision.io.image:read_file": _with_path(0, "path", writes=False),
    "numpy:memmap/__new__": _map_array,
    "numpy.lib._datasource:_FileOpeners/__getitem__": _choose_opener,
    "torch.autograd.profiler:profile/export_chrome_trace": _with_path(1, "path", writes=True),
    "h5py:File/__init__": _open_hdf5,
    "sqlite3:connect": _open_sqlite,
    "lmdb:open": _open_lmdb,
    "dbm:open": _connect,
    "duckdb:connect": _connect,
    "psycopg:connect": _connect,
    "psycopg2:connect": _connect,
}
