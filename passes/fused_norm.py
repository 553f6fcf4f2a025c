"""Saved models name these classes by this path."""

from .batch_norm.fused import Formula, Roles, SafeFusedNorm

__all__ = ["Formula", "Roles", "SafeFusedNorm"]
