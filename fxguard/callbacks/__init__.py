"""One line that guards a Lightning or transformers run. Each library is imported only when its guard is named."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .guard import RunWouldFail

if TYPE_CHECKING:
    from .for_lightning import LightningGuard
    from .for_transformers import TrainerGuard

__all__ = ["LightningGuard", "RunWouldFail", "TrainerGuard"]

_HOMES = {"LightningGuard": "for_lightning", "TrainerGuard": "for_transformers"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
