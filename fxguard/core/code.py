"""Tell whose code a file, a module or a frame is. Every part of fxguard asks here.

The answer decides which line a finding shows, which globals a run gets copies of, and which files `fix` may edit.
"""

from __future__ import annotations

import enum
import functools
import importlib.util
import os
import sys
import sysconfig
import traceback
from pathlib import Path
from types import FrameType

from .location import Location

_LIBRARY_FOLDERS = frozenset({"site-packages", "dist-packages"})
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep
_FXGUARD = os.path.dirname(os.path.dirname(os.path.realpath(__file__))) + os.sep
_ZOO = "models_zoo"  # its models stand for a user's


class Owner(enum.Enum):
    PYTHON = enum.auto()
    TORCH = enum.auto()
    FXGUARD = enum.auto()
    LIBRARY = enum.auto()  # any other that an installer has copied
    USER = enum.auto()  # also a library that is installed as editable, and code that has no file


@functools.cache
def owner_of_file(file: str) -> Owner:
    """Return the owner of a source file, by the name that a code object or a module gives it."""
    if file.startswith("<frozen"):
        return Owner.PYTHON
    if file.startswith("<eval_with_key"):  # the forward of an fx graph
        return Owner.TORCH
    if file.endswith((".pyx", ".pxd", ".pxi")):  # Cython names its sources by paths that lead nowhere
        return Owner.LIBRARY
    path = os.path.realpath(file)
    if path.startswith(_torchs_folder()):
        return Owner.TORCH
    if path.startswith(_FXGUARD) and not path.startswith(_FXGUARD + _ZOO):
        return Owner.FXGUARD
    if _LIBRARY_FOLDERS.intersection(path.split(os.sep)):
        return Owner.LIBRARY
    if path.startswith(_STANDARD_LIBRARY):
        return Owner.PYTHON
    return Owner.LIBRARY if _is_on_an_installers_record(Path(path)) else Owner.USER


def owner_of_module(name: str | None) -> Owner:
    """Return the owner of an imported module."""
    name = name or ""
    if _names_fxguard(name):
        return Owner.FXGUARD
    package = name.partition(".")[0]
    if package == "torch":
        return Owner.TORCH
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")  # `getattr` would wake a lazy module
    if isinstance(file, str):
        return owner_of_file(file)
    return Owner.PYTHON if package in sys.stdlib_module_names else Owner.USER


def owner_of_frame(frame: FrameType) -> Owner:
    """Return the owner of the code that a frame is running."""
    if _names_fxguard(str(frame.f_globals.get("__name__"))):
        return Owner.FXGUARD
    return owner_of_file(frame.f_code.co_filename)


def is_users_file(file: str) -> bool:
    """Whether the file is one that the user writes, and may edit."""
    return owner_of_file(file) is Owner.USER


def is_users_module(name: str | None) -> bool:
    return owner_of_module(name) is Owner.USER


def is_users_frame(frame: FrameType) -> bool:
    return owner_of_frame(frame) is Owner.USER


def is_model_code(frame: FrameType) -> bool:
    """Whether a finding may point at the frame's line. A model from a library has faults just as the user's has."""
    return owner_of_frame(frame) in (Owner.USER, Owner.LIBRARY)


def raised_at(error: BaseException) -> Location | None:
    """Return the innermost line of model code in the error's traceback."""
    places = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_model_code(frame)]
    if not places:
        return None
    frame, line = places[-1]
    return Location(frame.f_code.co_filename, line)


def _names_fxguard(module: str) -> bool:
    """Goes by the module's name, since in a checkout `fxguard.passes` lies outside the package's folder."""
    package, _, rest = module.partition(".")
    return package == "fxguard" and not rest.startswith(_ZOO)


@functools.cache
def _torchs_folder() -> str:
    """Find torch without importing it, which the command line's first process never does."""
    spec = importlib.util.find_spec("torch")
    assert spec is not None and spec.origin is not None
    return os.path.dirname(os.path.realpath(spec.origin)) + os.sep


def _is_on_an_installers_record(path: Path) -> bool:
    """Whether a folder above the file lists it as installed there, as after `pip install --target`."""
    for folder in path.parents:
        entry = f"{path.relative_to(folder).as_posix()},".encode()
        for record in folder.glob("*.dist-info/RECORD"):
            if any(line.startswith(entry) for line in record.read_bytes().splitlines()):
                return True
    return False
