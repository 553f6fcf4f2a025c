"""Saved models name these classes by this path."""

from .batch_norm.repairs import SafeBatchNorm, SafeGroupNorm, SafeNormModule

__all__ = ["SafeBatchNorm", "SafeGroupNorm", "SafeNormModule"]
