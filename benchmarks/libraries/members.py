"""Pick a small member of a family of models."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence

import torch
from torch import nn

from .subject import weights

#: What libraries call their small models, from the smallest.
SMALL_WORDS = (
    r"^test_", "atto|zepto", "femto", "pico", "nano", r"xxs|xx_small|xxtiny", r"_0[0-5]\d|0_?[25]|_?[a-z]0(_|$)",
    r"tiny|_ti?(_|$)|xs|mini", r"small|_s(_|\d|$)|(1[0-8]|26)(?!\d)", "base",
)  # fmt: skip
WEIGHED = 3  # of each family; to weigh them all would take longer than to judge the one


def smallest(names: Sequence[str], build: Callable[[str], nn.Module]) -> str:
    """Of the members whose names sound smallest, the one with the fewest weights."""
    likeliest = sorted(names, key=_rank)[:WEIGHED]
    counts = {}
    for name in likeliest if len(likeliest) > 1 else []:
        with contextlib.suppress(Exception), torch.device("meta"):  # some constructors read a tensor's values
            counts[name] = weights(build(name))
    return min(counts, key=counts.__getitem__, default=likeliest[0])


def _rank(name: str) -> int:
    return next((rank for rank, word in enumerate(SMALL_WORDS) if re.search(word, name)), len(SMALL_WORDS))
