"""Saved models name these classes by this path."""

from .empty_selection.repairs import EmptyExtreme, EmptyLoss, EmptyMean, EmptyRatio, EmptyView, NoRows

__all__ = ["EmptyExtreme", "EmptyLoss", "EmptyMean", "EmptyRatio", "EmptyView", "NoRows"]
