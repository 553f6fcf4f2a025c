"""Saved models name this class by this path."""

from fxguard.rules.rows import Rows

__all__ = ["Rows"]
