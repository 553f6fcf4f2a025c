"""Saved models name these classes by this path."""

from .cuda_limit.repairs import SplitRows

__all__ = ["SplitRows"]
