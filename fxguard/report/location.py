"""Saved reports name these classes by this path."""

from ..core.location import Location

__all__ = ["Location"]
