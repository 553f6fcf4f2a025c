"""What a repair may need while the model runs, and torch offers only privately. Rules get it as `rules.runtime`."""

from .core.private import AdaptiveOutput, buffer_slots, exporting, faking, in_backward, version, weights
from .emit.patch import original_class

__all__ = [
    "AdaptiveOutput", "buffer_slots", "exporting", "faking", "in_backward", "original_class", "version", "weights",
]  # fmt: skip
