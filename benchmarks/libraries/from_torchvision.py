"""One small member of each of torchvision's families. A family is the module that defines it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchvision import models

from . import members, oracle
from .subject import EXAMPLE_BATCH, LARGEST_BATCH_OF_LARGE_IMAGES, SMALL_SIDE, Inputs, Subject, images, of_images

CLASSES = 5
SIDES = (32, 64, 96, 224, 299)
FRAMES = (2, 16)
FLOW_SIDE = 128  # RAFT's pyramid of correlations needs that much
DETECTION_SIDE = 64
KEYPOINTS = 17
FEW_PROPOSALS = {"box_batch_size_per_image": 4, "rpn_post_nms_top_n_test": 4, "rpn_post_nms_top_n_train": 8}
OPTIONS: dict[str, dict[str, Any]] = {
    "googlenet": {"init_weights": False},  # its own initialisation is slow
    "inception": {"init_weights": False, "aux_logits": False},
    "vision_transformer": {"image_size": 64},
    "detection.faster_rcnn": FEW_PROPOSALS,
    "detection.keypoint_rcnn": FEW_PROPOSALS,
    "detection.mask_rcnn": FEW_PROPOSALS,
}


def families() -> list[str]:
    """The quantizable twins of the classifiers are left out."""
    return sorted({family for family in map(_family, models.list_models()) if not family.startswith("quantization")})


def build(family: str, member: str) -> Subject:
    create = functools.partial(_create, family)
    member = member or members.smallest([name for name in models.list_models() if _family(name) == family], create)
    return oracle.first_that_runs(_candidates(family, member, create(member)))


def _family(name: str) -> str:
    return models.get_model_builder(name).__module__.removeprefix("torchvision.models.")


def _create(family: str, name: str) -> nn.Module:
    task = family.partition(".")[0]
    options = dict(OPTIONS.get(family, {}))
    if task != "optical_flow":
        options["num_classes"] = CLASSES
    if task in ("detection", "segmentation"):
        options["weights_backbone"] = None
    if task == "detection" and "ssd" not in family:  # an SSD has one size
        options |= {"min_size": DETECTION_SIDE, "max_size": DETECTION_SIDE}
    return models.get_model(name, **options)


def _candidates(family: str, member: str, model: nn.Module) -> Iterator[Subject]:
    task = family.partition(".")[0]
    if task == "detection":  # these resize each image, so the side is no axis
        yield Subject(member, model, _scenes, DETECTION_SIDE, largest_batch=LARGEST_BATCH_OF_LARGE_IMAGES)
    elif task == "optical_flow":
        yield of_images(member, model, _pairs, FLOW_SIDE, ("batch _ side side", "batch _ side side", None))
    elif task == "video":
        for side in SIDES:
            for frames in FRAMES:
                subject = of_images(member, model, functools.partial(_clips, frames), side, "batch _ _ side side")
                yield subject if side <= SMALL_SIDE else replace(subject, largest_batch=EXAMPLE_BATCH)  # for memory
    else:
        for side in SIDES:
            yield of_images(member, model, images, side, "batch _ side side")


def _clips(frames: int, batch: int, side: int) -> Inputs:
    return (torch.randn(batch, 3, frames, side, side),)


def _pairs(batch: int, side: int) -> Inputs:
    updates = 2
    return torch.randn(batch, 3, side, side), torch.randn(batch, 3, side, side), updates


def _scenes(batch: int, side: int) -> Inputs:
    def target() -> dict[str, torch.Tensor]:
        return {
            "boxes": torch.tensor([[4.0, 6.0, 40.0, 44.0]]),
            "labels": torch.tensor([1]),
            "masks": torch.ones(1, side, side, dtype=torch.uint8),
            "keypoints": torch.tensor([20.0, 20.0, 1.0]).repeat(1, KEYPOINTS, 1),
        }

    return [torch.rand(3, side, side) for _ in range(batch)], [target() for _ in range(batch)]
