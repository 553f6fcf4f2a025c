"""Each architecture of transformers, from a shrunken configuration, with inputs made by the names of its arguments."""

from __future__ import annotations

import inspect
import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

from . import oracle, shrink
from .subject import Inputs, NotBuilt, Subject, brief, of_images, weights

#: An architecture is judged with the first of these heads that it has, and that head's labels.
HEADS = {
    "MODEL_FOR_SPEECH_SEQ_2_SEQ": "",
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM": "tokens",
    "MODEL_FOR_MASKED_LM": "tokens",
    "MODEL_FOR_CAUSAL_LM": "tokens",
    "MODEL_FOR_SEMANTIC_SEGMENTATION": "",
    "MODEL_FOR_IMAGE_CLASSIFICATION": "class",
    "MODEL_FOR_VIDEO_CLASSIFICATION": "class",
    "MODEL_FOR_AUDIO_CLASSIFICATION": "class",
    "MODEL_FOR_SEQUENCE_CLASSIFICATION": "class",
    "MODEL_FOR_OBJECT_DETECTION": "",
    "MODEL_FOR_DEPTH_ESTIMATION": "",
    "MODEL": "",
}
MOST_WEIGHTS = 40_000_000
TEXT_LENGTH = 6
TEXT_LENGTHS = range(1, shrink.POSITIONS + 5)
FIRST_WORD = 5  # the tokens below it are usually special
#: Of sound. The usual stack of convolutions needs 400 for one frame, and a training mask needs ten frames.
SAMPLES = (800, 4000)
FEWEST_SAMPLES = 384
SOUND_LENGTHS = 50  # spread evenly up to the example's
FRAMES = 2 * shrink.POSITIONS  # of a spectrogram
FRAMES_ABOVE = 8
LARGEST_SIDE = 256


def families() -> list[str]:
    """One for each class. Where several share a class, that is the one which it is named for."""
    by_class: dict[str, str] = {}
    for family in sorted({family for head in HEADS for family in getattr(modeling_auto, f"{head}_MAPPING_NAMES")}):
        name, _ = _classes(family)[0]
        if name not in by_class or name.lower().startswith(re.sub("[-_]", "", family)):
            by_class[name] = family
    return sorted(by_class.values())


def build(family: str, member: str) -> Subject:
    transformers.logging.set_verbosity_error()
    default = transformers.CONFIG_MAPPING[family]()
    reasons = []
    for name, labels in _classes(family):
        for recipe in shrink.RECIPES:
            try:
                model = _create(getattr(transformers, name), shrink.shrink(default, recipe))
                return oracle.first_that_runs(_candidates(model, labels))
            except Exception as error:
                reasons.append(str(error) if isinstance(error, NotBuilt) else brief(error))
    raise NotBuilt(reasons[0])


def _classes(family: str) -> list[tuple[str, str]]:
    """The class with the first head, and then the bare one."""
    found = {}
    for head, labels in HEADS.items():
        if names := getattr(modeling_auto, f"{head}_MAPPING_NAMES").get(family):
            found[names if isinstance(names, str) else names[0]] = labels
    classes = list(found.items())
    return classes[:1] + classes[1:][-1:]


def _create(kind: Any, config: Any) -> nn.Module:
    if kind.config_class is type(config.get_text_config()):  # the language model of a larger one
        config = config.get_text_config()
    with torch.device("meta"):
        count = weights(kind(config))
    if count > MOST_WEIGHTS:
        raise NotBuilt(f"it still has {count:,} weights")
    return kind(config)


def _candidates(model: Any, labels: str) -> Iterator[Subject]:
    takes = inspect.signature(model.forward).parameters
    labels = labels if "labels" in takes else ""
    if "input_ids" in takes:
        yield _text(model, labels, with_images=False)
    if "pixel_values" in takes and "input_ids" in takes:
        yield _text(model, labels, with_images=True)
    elif "pixel_values" in takes or "pixel_values_videos" in takes:
        yield from _pictures(model, labels, "pixel_values" if "pixel_values" in takes else "pixel_values_videos")
    for name in ("input_values", "input_features"):
        if name in takes:
            yield from _sounds(model, labels, name)


def _setting(model: Any, *names: str, default: int) -> int:
    """The first of these that the configuration or one of its parts has."""
    parts = [getattr(model.config, part, None) for part in model.config.sub_configs]
    for config in (model.config, *parts):
        for name in names:
            value = getattr(config, name, None)
            value = value[0] if isinstance(value, (list, tuple)) and value else value
            if isinstance(value, int):
                return value
    return default


def _words(batch: int, length: int) -> torch.Tensor:
    return torch.randint(FIRST_WORD, shrink.VOCABULARY // 2, (batch, length))


def _extras(model: Any, labels: str, batch: int) -> dict[str, torch.Tensor]:
    """The inputs that do not follow the second axis."""
    extras = {}
    if labels == "class":
        extras["labels"] = torch.arange(batch) % 2
    if labels != "tokens" and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        extras["decoder_input_ids"] = _words(batch, TEXT_LENGTH - 1)
    return extras


def _dims(inputs: Inputs, pattern: str, *names: str) -> dict[str, str]:
    return {name: pattern if name in names else "batch ..." for name in inputs}


def _text(model: Any, labels: str, with_images: bool) -> Subject:
    takes_mask = "attention_mask" in inspect.signature(model.forward).parameters
    side = min(_setting(model, "image_size", default=shrink.SIDE), LARGEST_SIDE)

    def make(batch: int, length: int) -> Inputs:
        inputs = {"input_ids": _words(batch, length), **_extras(model, labels, batch)}
        if takes_mask:
            inputs["attention_mask"] = torch.ones(batch, length, dtype=torch.long)
        if labels == "tokens":
            inputs["labels"] = inputs["input_ids"].clone()
        if with_images:
            inputs["pixel_values"] = torch.randn(batch, 3, side, side)
        return inputs

    along = ["input_ids", "attention_mask", *(["labels"] if labels == "tokens" else [])]
    dims = _dims(make(1, 1), "batch length", *along)
    boundaries = (shrink.WINDOW, 2 * shrink.WINDOW, shrink.POSITIONS)
    return Subject(type(model).__name__, model, make, TEXT_LENGTH, "length", TEXT_LENGTHS, boundaries, dims)


def _pictures(model: Any, labels: str, name: str) -> Iterator[Subject]:
    channels = _setting(model, "num_channels", default=3)
    frames = _setting(model, "num_frames", "frames_per_clip", default=0)
    own_side = min(_setting(model, "image_size", default=shrink.SIDE), LARGEST_SIDE)
    patch = _setting(model, "patch_size", default=own_side)
    for leading in [(frames, channels), (channels,)] if frames else [(channels,)]:

        def make(batch: int, side: int, leading: tuple[int, ...] = leading) -> Inputs:
            return {name: torch.randn(batch, *leading, side, side), **_extras(model, labels, batch)}

        dims = _dims(make(1, 1), f"batch {'_ ' * len(leading)}side side", name)
        for side in (own_side, 2 * shrink.SIDE):
            yield of_images(type(model).__name__, model, make, side, dims, [patch])


def _sounds(model: Any, labels: str, name: str) -> Iterator[Subject]:
    bins = _setting(model, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = _setting(model, "max_length", default=FRAMES)
    layouts: list[tuple[str, tuple[int | None, ...], int]] = []
    if name == "input_values":
        for length in SAMPLES:
            layouts += [("batch length", (None,), length), ("batch _ length", (1, None), length)]
    for length in (FRAMES, frames):
        layouts += [("batch length _", (None, bins), length), ("batch _ length", (bins, None), length)]
    for pattern, shape, length in layouts:

        def make(batch: int, length: int, shape: tuple[int | None, ...] = shape) -> Inputs:
            sound = torch.randn(batch, *(count or length for count in shape))
            return {name: sound, **_extras(model, labels, batch)}

        dims = _dims(make(1, 1), pattern, name)
        yield Subject(type(model).__name__, model, make, length, "length", _lengths(length), (length,), dims)


def _lengths(example: int) -> range:
    if example <= FEWEST_SAMPLES:
        return range(1, example + FRAMES_ABOVE + 1)
    step = (example - FEWEST_SAMPLES) // SOUND_LENGTHS
    return range(example - SOUND_LENGTHS * step, example + 1, step)
