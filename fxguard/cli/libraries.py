"""Models by name from torchvision, timm and transformers, with random weights and inferred inputs."""

from __future__ import annotations

import difflib
import importlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ..errors import UsageError, describe

Built = tuple[nn.Module, Callable[[int], Any] | None]


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.split(".")[0]
        raise UsageError(f"this needs {package}, which did not import ({error}): pip install {package}") from error


def _check_name(library: str, name: str, known: Sequence[str]) -> None:
    if name not in known:
        near = difflib.get_close_matches(name, known)
        raise UsageError(f"{library} has no model {name!r}" + (f"; did you mean {' or '.join(near)}?" if near else ""))


def _torchvision(name: str, args: list[Any], kwargs: dict[str, Any]) -> Built:
    models = require("torchvision.models")
    _check_name("torchvision", name.lower(), models.list_models())
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        kwargs = {"weights_backbone": None, **kwargs}
    model, family = builder(*args, **kwargs), builder.__module__
    crop = getattr(next(iter(models.get_model_weights(name))).transforms(), "crop_size", [224])[0]
    if ".detection." in family:
        return model, lambda size: (
            [torch.rand(3, 224, 224) for _ in range(size)],
            [_target(model) for _ in range(size)],
        )
    if ".optical_flow." in family:
        return model, lambda size: (torch.rand(size, 3, 128, 128), torch.rand(size, 3, 128, 128))
    return model, lambda size: torch.rand(size, 3, *[16] * (".video." in family), crop, crop)


def _target(detector: nn.Module) -> dict[str, torch.Tensor]:
    target = {"boxes": torch.tensor([[20.0, 30.0, 140.0, 160.0]]), "labels": torch.tensor([1])}
    heads = getattr(detector, "roi_heads", None)
    if getattr(heads, "mask_head", None) is not None:
        target["masks"] = torch.ones(1, 224, 224, dtype=torch.uint8)
    if getattr(heads, "keypoint_head", None) is not None:
        target["keypoints"] = torch.tensor([80.0, 90.0, 1.0]).repeat(1, 17, 1)
    return target


def _timm(name: str, args: list[Any], kwargs: dict[str, Any]) -> Built:
    timm = require("timm")
    _check_name("timm", name.split(".")[0], timm.list_models())
    model = timm.create_model(name, *args, **kwargs)
    channels, *image = model.pretrained_cfg["input_size"]
    image = [kwargs["img_size"]] * 2 if type(kwargs.get("img_size")) is int else kwargs.get("img_size", image)
    return model, lambda size: torch.rand(size, kwargs.get("in_chans", channels), *image)


def _transformers(name: str, args: list[Any], kwargs: dict[str, Any]) -> Built:
    transformers = require("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, *args, trust_remote_code=False, **kwargs)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot get the configuration of {name!r}: {describe(error)}") from error
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    model = cls(config) if cls else transformers.AutoModel.from_config(config)
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    side = getattr(vision, "image_size", 224)
    shapes = {
        "pixel_values": lambda: (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)),
        "input_values": lambda: (16000,),
        "input_features": lambda: (config.num_mel_bins, 2 * config.max_source_positions),
    }
    names = [
        model.main_input_name,
        *["decoder_input_ids"] * ("decoder_input_ids" in inspect.signature(model.forward).parameters),
    ]
    if hasattr(config, "text_config") and hasattr(model, "text_model"):
        names = ["input_ids", "pixel_values"]
    if not all(n in shapes or n.endswith("input_ids") for n in names):
        return model, None
    words = min(getattr(config, "vocab_size", 100), 100)
    return model, lambda size: {
        n: torch.rand(size, *shapes[n]()) if n in shapes else torch.randint(min(3, words - 1), words, (size, 16))
        for n in names
    }


SOURCES = {"torchvision": _torchvision, "timm": _timm, "hf": _transformers}
