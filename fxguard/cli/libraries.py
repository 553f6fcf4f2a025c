"""Models by name from torchvision, timm and transformers, with random weights and inferred inputs."""

from __future__ import annotations

import difflib
import importlib
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ..core import tree
from ..errors import UsageError, describe
from ..isolate import settings

#: What each name that people give an axis stands for among a model's own. The first that the model has counts.
_MEANINGS = {
    **dict.fromkeys(("side", "size"), (("height", "width"),)),
    "s": (("height", "width"), ("length",)),
    **dict.fromkeys(("height", "h"), (("height",),)),
    **dict.fromkeys(("width", "w"), (("width",),)),
    **dict.fromkeys(("length", "l", "seq", "sequence"), (("length",),)),
    **dict.fromkeys(("frames", "t", "time"), (("frames",), ("length",))),
}
_IMAGES = "batch _ height width"
_TEXT_LENGTH, _MOST_WORDS = 16, 100
_SPECIAL_TOKENS = 3  # the lowest ids usually pad, start or end a text
_CLIP_LENGTH = 16000  # a second of speech


class LibraryModel(NamedTuple):
    model: nn.Module
    example: Callable[[int], Any] | None = None
    dims: Mapping[Any, str] = {}  # for each of the example's inputs that has other axes


def dims_for(built: LibraryModel, names: Iterable[str], reference: str) -> dict[Any, str]:
    """The model's own patterns, with the user's names for the axes that are to vary."""
    own = dict.fromkeys(word for pattern in built.dims.values() for word in pattern.split())
    own = {word: None for word in own if word not in ("batch", "_")}
    renamed = {"batch": "batch"}
    for name in names:
        meant = next((words for words in _MEANINGS.get(name.lower(), ()) if own.keys() >= set(words)), None)
        if meant is None:
            known = [*(["side"] if "height" in own else []), *own]
            raise UsageError(f"{reference} has no axis {name!r}: pass {' or '.join(known) or '--input, with the axis'}")
        if taken := renamed.keys() & meant:
            raise UsageError(f"the axes {renamed[min(taken)]!r} and {name!r} are both the {min(taken)}: pass one")
        renamed.update(dict.fromkeys(meant, name))
    return {key: " ".join(renamed.get(word, "_") for word in pattern.split()) for key, pattern in built.dims.items()}


def spell_inputs(example: Callable[[int], Any]) -> str:
    """Their shapes, with B for the batch."""
    with torch.random.fork_rng(devices=[]):
        inputs = example(1)
    parts = []
    for path, tensor in tree.leaves(inputs):
        name = "".join(f"{key}=" for key in path if isinstance(key, str))
        is_one_sample = len(path) > 1  # a detector takes lists of them
        lengths = map(str, tensor.shape if is_one_sample else ("B", *tensor.shape[1:]))
        text = f"{name}({', '.join(lengths)}) {str(tensor.dtype).removeprefix('torch.')}"
        parts.append(f"{text} for each sample" if is_one_sample else text)
    return "; ".join(parts)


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


def _torchvision(name: str, args: list[Any], kwargs: dict[str, Any]) -> LibraryModel:
    models = require("torchvision.models")
    _check_name("torchvision", name.lower(), models.list_models())
    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        kwargs = {"weights_backbone": None, **kwargs}
    model, family = builder(*args, **kwargs), builder.__module__
    crop = getattr(next(iter(models.get_model_weights(name))).transforms(), "crop_size", [224])[0]
    if ".detection." in family:

        def samples(size: int) -> Any:
            return [torch.rand(3, 224, 224) for _ in range(size)], [_target(model) for _ in range(size)]

        return LibraryModel(model, samples, {0: "_ height width"})
    if ".optical_flow." in family:
        return LibraryModel(model, lambda size: tuple(torch.rand(2, size, 3, 128, 128)), {0: _IMAGES, 1: _IMAGES})
    if ".video." in family:
        return LibraryModel(model, lambda size: torch.rand(size, 3, 16, crop, crop), {0: "batch _ frames height width"})
    return LibraryModel(model, lambda size: torch.rand(size, 3, crop, crop), {0: _IMAGES})


def _target(detector: nn.Module) -> dict[str, torch.Tensor]:
    target = {"boxes": torch.tensor([[20.0, 30.0, 140.0, 160.0]]), "labels": torch.tensor([1])}
    heads = getattr(detector, "roi_heads", None)
    if getattr(heads, "mask_head", None) is not None:
        target["masks"] = torch.ones(1, 224, 224, dtype=torch.uint8)
    if getattr(heads, "keypoint_head", None) is not None:
        target["keypoints"] = torch.tensor([80.0, 90.0, 1.0]).repeat(1, 17, 1)
    return target


def _timm(name: str, args: list[Any], kwargs: dict[str, Any]) -> LibraryModel:
    timm = require("timm")
    _check_name("timm", name.split(".")[0], timm.list_models())
    model = timm.create_model(name, *args, **kwargs)
    channels, *image = model.pretrained_cfg["input_size"]
    image = [kwargs["img_size"]] * 2 if type(kwargs.get("img_size")) is int else kwargs.get("img_size", image)
    return LibraryModel(model, lambda size: torch.rand(size, kwargs.get("in_chans", channels), *image), {0: _IMAGES})


def _transformers(name: str, args: list[Any], kwargs: dict[str, Any]) -> LibraryModel:
    transformers = require("transformers")
    try:
        config = transformers.AutoConfig.from_pretrained(name, *args, trust_remote_code=False, **kwargs)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot get the configuration of {name!r}: {describe(error)}") from error
    cls = getattr(transformers, (config.architectures or [""])[0], None)
    with settings.restored():
        torch.set_default_dtype(_dtype_in(config))
        model = cls(config) if cls else transformers.AutoModel.from_config(config)
    vision = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
    side = getattr(vision, "image_size", 224)
    shapes = {
        "pixel_values": lambda: (getattr(vision, "num_channels", 3), *([side] * 2 if isinstance(side, int) else side)),
        "input_values": lambda: (_CLIP_LENGTH,),
        "input_features": lambda: (config.num_mel_bins, 2 * config.max_source_positions),
    }
    names = [model.main_input_name]
    if "decoder_input_ids" in inspect.signature(model.forward).parameters:
        names.append("decoder_input_ids")
    if hasattr(config, "text_config") and hasattr(model, "text_model"):
        names = ["input_ids", "pixel_values"]
    if not all(n in shapes or n.endswith("input_ids") for n in names):
        return LibraryModel(model)
    words = min(getattr(config, "vocab_size", _MOST_WORDS), _MOST_WORDS)

    def tokens(size: int) -> torch.Tensor:
        return torch.randint(min(_SPECIAL_TOKENS, words - 1), words, (size, _TEXT_LENGTH))

    def example(size: int) -> Any:
        return {n: torch.rand(size, *shapes[n]()).to(model.dtype) if n in shapes else tokens(size) for n in names}

    patterns = {"pixel_values": _IMAGES, "input_features": "batch _ length", "decoder_input_ids": "batch _"}
    return LibraryModel(model, example, {name: patterns.get(name, "batch length") for name in names})


def _dtype_in(config: Any) -> torch.dtype:
    """The type that `from_pretrained` would give the model. Before transformers 4.56 the setting had another name."""
    named = vars(config).get("dtype") or vars(config).get("torch_dtype") or torch.get_default_dtype()
    dtype = getattr(torch, named.removeprefix("torch."), None) if isinstance(named, str) else named
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise UsageError(f"a model cannot be built in {named!r}: pass a type such as --arg dtype=float32")
    return dtype


SOURCES = {"torchvision": _torchvision, "timm": _timm, "hf": _transformers}
