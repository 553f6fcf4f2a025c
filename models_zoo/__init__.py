"""Small models with known faults, written the way that people met those faults.

Each file has `build()`, which returns a model and an example, `CODE`, the rule that it shows, and may have `OPTIONS`
for `fxguard.check`.
"""

from __future__ import annotations

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxguard.errors import UsageError

__all__ = ["Entry", "load", "names"]


@dataclass(frozen=True)
class Entry:
    model: nn.Module
    example: Any
    options: dict[str, Any]
    code: str
    summary: str


def names() -> list[str]:
    return sorted(info.name for info in pkgutil.iter_modules(__path__))


def load(name: str) -> Entry:
    """The model in training mode, with the same weights and example each time."""
    if name not in names():
        raise UsageError(f"the zoo has no model {name!r}: pass one of {', '.join(names())}")
    module = importlib.import_module(f"{__name__}.{name}")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model, example = module.build()
    return Entry(model, example, dict(getattr(module, "OPTIONS", {})), module.CODE, str(module.__doc__).splitlines()[0])
