"""Saved models name these classes by this path."""

from fxguard.rules.rows import Rows

__all__ = ["Rows"]
