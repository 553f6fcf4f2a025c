"""Layers with a repair built in, for people who would rather edit their source than patch a model."""

# In a checkout `passes` lies beside this package, where mypy does not look for it.
from .passes.batch_norm.layers import BatchNorm1d, BatchNorm2d, BatchNorm3d  # type: ignore[import-not-found]

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]
