"""Saved models name these classes by this path."""

from .shared.rows import Rows

__all__ = ["Rows"]
