"""What a repair may need while the model runs, and torch offers only privately. Rules get it as `rules.runtime`."""

from .core.private import (
    AdaptiveOutput,
    buffer_slots,
    exporting,
    faking,
    follows_data,
    has_storage,
    in_backward,
    is_scripted,
    outside_transforms,
    tracing,
    version,
    weights,
)
from .emit.names import original_class
from .emit.swaps import keep_repairs

__all__ = [
    "AdaptiveOutput", "buffer_slots", "exporting", "faking", "follows_data", "has_storage", "in_backward",
    "is_scripted", "keep_repairs", "original_class", "outside_transforms", "tracing", "version", "weights",
]  # fmt: skip
