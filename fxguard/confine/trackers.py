"""What experiment trackers do in a room: nothing."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

from . import scratch
from .files import Call
from .room import Room, inside
from .stand_ins import Replacement

#: The packages whose objects take nothing in a room, so that a run needs no copy of them.
TRACKERS = ("torch.utils.tensorboard", "tensorboard", "tensorboardX", "wandb", "mlflow")


class Sink:
    """In place of a tracker's run or the like. It takes any call, and keeps nothing."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        pass

    def __call__(self, /, *args: Any, **kwargs: Any) -> Sink:
        return self

    def __getitem__(self, key: Any) -> Sink:
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Iterator[Any]:
        return iter(())

    def __enter__(self) -> Sink:
        return self

    def __exit__(self, *_: object) -> None:
        pass


def _make_log_folder(room: Room, original: Call, writer: Any) -> Sink:
    """Scripts put their configuration in the folder that a new writer has made."""
    with inside(room):
        os.makedirs(getattr(writer, "logdir", None) or writer.log_dir, exist_ok=True)
    return Sink()


def _take(room: Room, original: Call, *args: Any, **kwargs: Any) -> Sink:
    return Sink()


def _start_wandb(room: Room, original: Call, *args: Any, **kwargs: Any) -> Any:
    """A script reads its settings back from the run. But even a disabled run stays in the process."""
    if scratch.process_folder is None:
        return Sink()
    with inside(room):
        return original(*args, **{**kwargs, "mode": "disabled"})


def _configure_wandb(room: Room, original: Call, *args: Any, **kwargs: Any) -> None:
    if scratch.process_folder is not None:  # there the run is a disabled one
        original(*args, **kwargs)


_WRITING = r"add_\w+|flush|close"
_OF_A_RUN = r"_?log|log_\w+|finish|save|alert|(un)?watch|define_metric|(use|link|upsert|finish)_(artifact|model)"
_OF_MLFLOW = r"(log|set|delete|create|register|update)_\w+|(start|end)_run|autolog"
_OF_THE_HUB = r"(create|upload|delete|update)_\w+"

REPLACEMENTS: dict[str, Replacement] = {
    "torch.utils.tensorboard.writer:SummaryWriter/_get_file_writer": _make_log_folder,
    "tensorboardX.writer:SummaryWriter/_get_file_writer": _make_log_folder,
    f"torch.utils.tensorboard.writer:SummaryWriter/{_WRITING}": _take,
    f"tensorboardX.writer:SummaryWriter/{_WRITING}": _take,
    f"wandb:{_OF_A_RUN}|login": _take,
    "wandb:init": _start_wandb,
    f"wandb.sdk.wandb_run:Run/{_OF_A_RUN}": _take,
    "wandb.sdk.wandb_summary:SummaryDict/__(set|del)(item|attr)__|update": _take,
    "wandb.sdk.wandb_config:Config/__set(item|attr)__|update|setdefaults": _configure_wandb,
    f"mlflow:{_OF_MLFLOW}": _take,
    f"mlflow.tracking.fluent:{_OF_MLFLOW}": _take,
    f"mlflow.tracking.client:MlflowClient/{_OF_MLFLOW}": _take,
    "mlflow.models.model:Model/log": _take,
    f"huggingface_hub.hf_api:HfApi/{_OF_THE_HUB}": _take,
    f"huggingface_hub.hf_api:{_OF_THE_HUB}": _take,
}
