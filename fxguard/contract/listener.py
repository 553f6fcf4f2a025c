"""A way to see the values in a run, of which a trace keeps only the shapes."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ..core import tree
from .records import Call


class Listener:
    """Is shown the tensors of one forward, and must not change them. They are in the order of the call's `Value`s."""

    def before(self, call: Call, inputs: list[Tensor]) -> None:
        """See the tensors of a call that is about to be made."""

    def after(self, call: Call, outputs: list[Tensor]) -> None:
        """See the tensors that a call has returned."""

    def returned(self, results: Mapping[tree.Path, Tensor]) -> None:
        """See what the model has returned. The paths are those of `Run.outputs`."""
