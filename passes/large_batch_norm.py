"""Saved models name this class by this path."""

from .batch_norm.large import WideBatchNorm

__all__ = ["WideBatchNorm"]
