"""Read a checkpoint that lies in several files: an index with its shards, or a distributed checkpoint of torch's."""

from __future__ import annotations

import dataclasses
import enum
import json
import pickle
import re
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from ..errors import UsageError, describe
from . import checkpoint

# As in "model.safetensors.index.json", and for a variant "model.safetensors.index.fp16.json".
_INDEX = re.compile(r"\.index(\.\w+)?\.json$")
_SHARD = re.compile(r"-\d+-of-\d+")
_METADATA = ".metadata"  # the index of a distributed checkpoint
#: The files that hold the weights in a folder which a library has saved. The first kind that it has counts. One file
#: comes before an index, as in `from_pretrained`, since a save in one file leaves an earlier index behind.
_IN_A_FOLDER = (
    _METADATA, "*model.safetensors", "*.safetensors.index.json", "*pytorch_model.bin", "*.index.json", "*.index.*.json",
    "*.safetensors",
)  # fmt: skip


def read(path: str) -> Any:
    """All that a checkpoint holds. `path` may name its only file, its folder, its index or any of its shards."""
    file = _main_file(Path(path))
    if file.name == _METADATA:
        return _read_distributed(file.parent)
    if _INDEX.search(file.name):
        return _read_indexed(file)
    return checkpoint.read(str(file) if file != Path(path) else path)


def _main_file(path: Path) -> Path:
    if path.is_dir():
        return _main_file(_in_folder(path))
    if path.suffix == ".distcp":
        return path.with_name(_METADATA)
    indexes = [file for file in sorted(path.parent.iterdir()) if _INDEX.search(file.name)] if _is_shard(path) else []
    return next((index for index in indexes if path.name in _shards_in(index)), path)


def _is_shard(path: Path) -> bool:
    return path.is_file() and bool(_SHARD.search(path.name))


def _in_folder(folder: Path) -> Path:
    for pattern in _IN_A_FOLDER:
        found = sorted(folder.glob(pattern))
        if len(found) > 1:
            raise UsageError(f"{str(folder)!r} has several checkpoints: name one, such as {str(found[0])!r}")
        if found:
            return found[0]
    raise UsageError(
        f"{str(folder)!r} is a folder, and holds neither what save_pretrained writes nor a distributed checkpoint: "
        "name the file with the weights. DeepSpeed's shards must first be joined, by the zero_to_fp32.py beside them"
    )


def _shards_in(index: Path) -> list[str]:
    try:
        return sorted(set(map(str, json.loads(index.read_bytes())["weight_map"].values())))
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"cannot read {str(index)!r} as an index of shards ({describe(error)})") from error


def _read_indexed(index: Path) -> dict[str, Any]:
    state = {}
    for name in _shards_in(index):
        if not (index.parent / name).is_file():
            raise UsageError(f"{str(index)!r} lists the shard {name!r}, which is not beside it")
        state.update(checkpoint.read(str(index.parent / name)))
    return state


def _read_distributed(folder: Path) -> dict[str, torch.Tensor]:
    """Its tensors, under keys that spell out where they lay, such as "model.head.weight"."""
    import torch.distributed.checkpoint as dcp  # it takes seconds

    class Reader(dcp.FileSystemReader):
        def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
            with open(folder / _METADATA, "rb") as stream:
                return _MetadataUnpickler(stream).load()

    try:
        entries = Reader(folder).read_metadata().state_dict_metadata
        state = {
            name: torch.empty(entry.size, dtype=entry.properties.dtype, device="cpu")
            for name, entry in entries.items()
            if isinstance(entry, dcp.TensorStorageMetadata)  # any other is a pickle
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that there is no process group
            dcp.load(state, storage_reader=Reader(folder))
    except (Exception, dcp.CheckpointException) as error:
        causes = [cause for cause, _ in getattr(error, "failures", {}).values()] or [error]
        raise UsageError(f"cannot read the distributed checkpoint in {str(folder)!r}: {describe(causes[0])}") from error
    return state


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would run any code that the file names. This makes only its records, sizes and types."""

    def find_class(self, module: str, name: str) -> Any:
        if name.isidentifier() and (module == "torch" or module.startswith("torch.distributed.checkpoint.")):
            found = getattr(sys.modules.get(module), name, None)
            is_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum))
            if is_record or found is torch.Size or isinstance(found, torch.dtype):
                return found
        return checkpoint.Skipped
