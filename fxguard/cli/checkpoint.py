"""Read a checkpoint file without running any code from it."""

from __future__ import annotations

import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from ..errors import UsageError, describe
from . import libraries

SAVE_THE_WEIGHTS = (
    "fxguard runs no code from a checkpoint, so save the weights alone, with torch.save(model.state_dict(), path)"
)
_LFS_POINTER, _ZIP = b"version https://git-lfs", b"PK\x03\x04"
_OLD_FORMAT = b"\x80\x02\x8a"  # how torch's files began before they were zip archives
_PICKLES = 5  # in that format, before the tensors' bytes
_SAFETENSORS_LENGTH = 8  # bytes, which give the length of the JSON that follows them
# torch can list the classes in a file only since it writes zip archives. These are the usual ones in older files.
_USUAL_CLASSES = (
    "argparse.Namespace", "numpy.dtype", "numpy.ndarray", "collections.defaultdict",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
)  # fmt: skip


class Skipped:
    """Stands in for an object beside the weights, whose own class is never imported or called."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read(path: str) -> Any:
    if not Path(path).is_file():
        raise UsageError(f"there is no file {path!r}")
    with open(path, "rb") as stream:
        start = stream.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise UsageError(f"{path!r} is a Git LFS pointer, and not the weights: fetch them with `git lfs pull`")
    truncated = UsageError(f"{path!r} is truncated or damaged, as after a copy or a save that did not finish")
    if len(start) <= _SAFETENSORS_LENGTH or (start.startswith(_ZIP) and not zipfile.is_zipfile(path)):
        raise truncated
    if start[_SAFETENSORS_LENGTH:].startswith(b"{"):
        safetensors = libraries.require("safetensors")
        try:
            return libraries.require("safetensors.torch").load_file(path)
        except safetensors.SafetensorError as error:
            raise truncated from error
    try:
        return _unpickled(path, is_zip=start.startswith(_ZIP))
    except Exception as error:
        if start.startswith(_OLD_FORMAT) and (_ends_in_a_pickle(path) or "unexpected EOF" in str(error)):
            raise truncated from error
        if start.startswith(_OLD_FORMAT) and "zipfile format" in str(error):
            raise UsageError(
                f"{path!r} is in the format from before torch 1.6, which torch {torch.__version__} reads only by "
                "running its code. If you trust it, load it once with weights_only=False and torch.save the result"
            ) from error
        cause = describe(error.__context__ or error)
        raise UsageError(f"cannot read {path!r} safely as a state dict ({cause}): {SAVE_THE_WEIGHTS}") from error


def _unpickled(path: str, is_zip: bool) -> Any:
    """torch puts items only into a real dict or list, and its error shows which class has to be one."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else _USUAL_CLASSES
    stand_ins: dict[str, type] = {name: type(name, (Skipped,), {}) for name in names}
    while True:
        try:
            with torch.serialization.safe_globals([(kind, name) for name, kind in stand_ins.items()]):
                return torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, TypeError) as error:  # the latter on torch 2.6
            complaint = str(error.__context__ or error)
            blamed = [name for name, kind in stand_ins.items() if issubclass(kind, Skipped) and f"{name}'" in complaint]
            if not blamed:
                raise
            is_mapping = "SETITEM" in complaint or "item assignment" in complaint
            stand_ins[blamed[0]] = _making(OrderedDict if is_mapping else list)


def _making(container: type) -> type:
    return type("Container", (), {"__new__": lambda *_: container()})


def _ends_in_a_pickle(path: str) -> bool:
    with open(path, "rb") as stream:
        try:
            for _ in range(_PICKLES):
                list(pickletools.genops(stream))
        except ValueError:
            return True
    return False
