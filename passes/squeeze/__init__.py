"""The rules about a squeeze that drops an axis. Saved models name the repairs by this path."""

from .repairs import KeepAxes, KeepAxesInTurn

__all__ = ["KeepAxes", "KeepAxesInTurn"]
