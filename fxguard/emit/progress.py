"""Carry what repairs have counted through a state dict, so that a resumed run goes on as the unbroken one does.

It rides in the dict's `_metadata`, since the keys must stay the original's. Saved models name both hooks by their
import paths.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ..core import private
from ..repair import Repair
from .layers import own_repairs

_KEY = "fxguard"


def keep_progress(module: nn.Module) -> None:
    """Have the module's state dict carry the progress of its own repairs, if they keep any."""
    if _counting(module) and save_progress not in private.state_dict_hooks(module):
        module.register_state_dict_post_hook(save_progress)
        module.register_load_state_dict_pre_hook(load_progress)


def save_progress(module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    metadata[_KEY] = [repair.progress() for repair in _counting(module)]


def load_progress(module: nn.Module, state: Mapping[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    if not any(key.startswith(prefix) for key in state):  # a partial load, of other layers
        return
    repairs, saved = _counting(module), metadata.get(_KEY, [])
    if len(saved) != len(repairs):
        saved = [None] * len(repairs)
    for repair, progress in zip(repairs, saved, strict=True):
        repair.resume(progress)


def _counting(module: nn.Module) -> list[Repair]:
    return [repair for repair in own_repairs(module) if type(repair).progress is not Repair.progress]
