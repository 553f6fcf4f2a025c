"""What a repair may need while the model runs, and torch offers only privately. Rules get it as `rules.runtime`."""

from .core.private import (
    AdaptiveOutput,
    buffer_slots,
    exporting,
    faking,
    follows_data,
    in_backward,
    outside_transforms,
    version,
    weights,
)
from .emit.names import original_class

__all__ = [
    "AdaptiveOutput", "buffer_slots", "exporting", "faking", "follows_data", "in_backward", "original_class",
    "outside_transforms", "version", "weights",
]  # fmt: skip
