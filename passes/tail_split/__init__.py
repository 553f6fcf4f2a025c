"""The rules about kernels that work in steps of rows. Saved models name `TailSplit` by this path."""

from .rule import TailSplit

__all__ = ["TailSplit"]
