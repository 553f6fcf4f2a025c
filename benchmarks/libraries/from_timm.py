"""One small member of each of timm's families."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import timm
import torch

from . import members, oracle
from .subject import Subject, images, of_images, weights

CLASSES = 5
SIDES = (32, 64, 96, 128)  # tried in turn, before the one that the model was trained at
#: Fewer blocks, in each of the ways that timm's constructors take them. Two keep a shifted window beside a plain one.
SHALLOW: tuple[dict[str, Any], ...] = (
    {"depth": 2},
    {"depths": (1, 1, 2, 1)},
    {"layers": (1, 1, 2, 1)},
    {"depths": (1, 2, 1)},
    {"depth": (1, 2, 1)},
    {"depth": (1, 1, 2, 1)},
    {"num_blocks": 2},
)


def families() -> list[str]:
    return timm.list_modules()


def build(family: str, member: str) -> Subject:
    member = member or members.smallest(timm.list_models(module=family), timm.create_model)
    return oracle.first_that_runs(_candidates(member))


def _candidates(member: str) -> Iterator[Subject]:
    config = timm.models.get_pretrained_cfg(member)
    own_side = config.input_size[-1] if config else 224
    is_fixed = bool(config and config.fixed_input_size)
    shallow = _shallow(member)
    for options in [shallow, {}] if shallow else [{}]:
        model = None if is_fixed else timm.create_model(member, num_classes=CLASSES, **options)
        for side in (*(side for side in SIDES if side < own_side), own_side):
            if is_fixed:
                sized = {} if side == own_side else {"img_size": side}
                try:
                    model = timm.create_model(member, num_classes=CLASSES, **sized, **options)
                except Exception:
                    continue
            assert model is not None
            yield of_images(member, model, images, side, "batch _ side side")


def _shallow(member: str) -> dict[str, Any]:
    with contextlib.suppress(Exception), torch.device("meta"):
        full = weights(timm.create_model(member))
        for options in SHALLOW:
            with contextlib.suppress(Exception):
                if weights(timm.create_model(member, **options)) < full:
                    return options
    return {}
