"""The places where confined code really writes: scratch space, and the caches of compilers and downloads."""

from __future__ import annotations

import contextlib
import getpass
import os
import tempfile
from collections.abc import Iterable
from functools import cached_property

#: Set in a process of fxguard's own, such as the worker. All its scratch space lies there, and its parent removes that.
process_folder: str | None = None
#: Set where a whole script is confined: the only caches that it may really write to.
kept_by_a_script: list[str] | None = None

DOWNLOADS = ("HF_HUB_CACHE", "HF_XET_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "TORCH_HOME")
_DEVICES = ("/dev", "/proc", "/sys")
SHARED_MEMORY = "/dev/shm"  # it holds plain files, which may be the user's


class Scratch:
    """One room's folder, which is made when it is first needed."""

    def __init__(self, outer: Scratch | None) -> None:
        self.outer = outer
        self._made: tempfile.TemporaryDirectory[str] | None = None
        self.path = ""  # until it is made

    def folder(self, name: str) -> str:
        if self._made is None:
            self._made = tempfile.TemporaryDirectory(prefix="fxguard-", dir=process_folder, ignore_cleanup_errors=True)
            self.path = os.path.realpath(self._made.name)
        os.makedirs(os.path.join(self.path, name), exist_ok=True)
        return os.path.join(self.path, name)

    def remove(self) -> None:
        if self._made is not None:
            self._made.cleanup()

    def is_writable(self, path: str) -> bool:
        """Whether confined code may really write at this absolute path."""
        if self.path and is_within(path, [self.path]):
            return True
        if self.outer:
            return self.outer.is_writable(path)
        return is_device(path) or is_within(path, filter(None, [process_folder, *self._caches]))

    @cached_property
    def _caches(self) -> list[str]:
        return list(caches().values()) if kept_by_a_script is None else kept_by_a_script


def is_within(path: str, folders: Iterable[str]) -> bool:
    return any(path == folder or path.startswith(folder + os.sep) for folder in folders)


def is_device(path: str) -> bool:
    return is_within(path, _DEVICES) and not is_within(path, [SHARED_MEMORY])


def usual_cache() -> str:
    """The folder that holds most of a user's caches."""
    return os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def caches() -> dict[str, str]:
    """Each cache's folder, by the variable that moves it. One that holds the working directory is no mere cache."""
    home = os.path.expanduser("~")
    usual = usual_cache()
    hugging_face = os.environ.get("HF_HOME") or os.path.join(usual, "huggingface")
    user = "user"
    with contextlib.suppress(KeyError, OSError):  # a container's user may have no name
        user = getpass.getuser()
    defaults = {
        "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), f"torchinductor_{user}"),
        "TORCH_EXTENSIONS_DIR": os.path.join(usual, "torch_extensions"),
        "TRITON_CACHE_DIR": os.path.join(os.environ.get("TRITON_HOME") or home, ".triton", "cache"),
        "CUDA_CACHE_PATH": os.path.join(home, ".nv", "ComputeCache"),
        "CUPY_CACHE_DIR": os.path.join(home, ".cupy", "kernel_cache"),
        "NUMBA_CACHE_DIR": os.path.join(usual, "numba"),
        "HF_HUB_CACHE": os.path.join(hugging_face, "hub"),
        "HF_XET_CACHE": os.path.join(hugging_face, "xet"),
        "HF_DATASETS_CACHE": os.path.join(hugging_face, "datasets"),
        "HF_MODULES_CACHE": os.path.join(hugging_face, "modules"),
    }
    found = {variable: os.environ.get(variable) or default for variable, default in defaults.items()}
    found["TORCH_HOME"] = os.path.join(os.environ.get("TORCH_HOME") or os.path.join(usual, "torch"), "hub")
    real = {variable: os.path.realpath(os.path.expanduser(folder)) for variable, folder in found.items()}
    return {variable: folder for variable, folder in real.items() if not is_within(os.getcwd(), [folder])}
