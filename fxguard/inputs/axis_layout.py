"""The example's other axes: where they lie, and how inputs with other lengths are made."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..core import tree
from ..core.tree import Inputs


class AxisSpan(NamedTuple):
    """A dimension that follows an axis."""

    axis: str
    scale: int = 1
    offset: int = 0

    def at(self, lengths: Mapping[str, Any]) -> Any:
        length = lengths[self.axis]
        return length if (self.scale, self.offset) == (1, 0) else self.scale * length + self.offset


#: By a tensor's path, and then by the position of the dimension.
AxisSpans = Mapping[tree.Path, Mapping[int, AxisSpan]]


@dataclass(frozen=True)
class AxisLayout:
    lengths: Mapping[str, int]  # of the example
    spans: AxisSpans
    make: Callable[[int, Mapping[str, int]], Inputs]  # fresh inputs, from a batch size and a length for each axis
    regular: bool = True  # whether the spans account for all that changes
    resizes: bool = False  # the inputs that are run are of fxguard's making

    def ties(self, axis: str) -> int:
        """Return the most dimensions of one tensor that follow this axis."""
        counts = [sum(span.axis == axis for span in spans.values()) for spans in self.spans.values()]
        return max([1, *counts])
