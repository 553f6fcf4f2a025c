"""Saved models name this class by this path."""

from .tail_split.divisor_cliff import FastTail

__all__ = ["FastTail"]
