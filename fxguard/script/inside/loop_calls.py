"""Watch the torch calls in the loop's own code, to find the first that goes otherwise than in a good step."""

from __future__ import annotations

from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ...core import private, tree
from ...core.location import Location
from . import stack
from .timeline import Timeline

_BROADCASTING_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


@dataclass(frozen=True)
class LoopCall:
    """One call that may be to blame, with its own arguments."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    location: Location
    usual_shapes: list[torch.Size] | None  # of its tensors, the first time that its line ran
    step: int
    when: str
    lines: tuple[Location, ...]  # the user's that lead to it, the innermost first

    @property
    def tensors(self) -> list[torch.Tensor]:
        return tree.tensors((self.args, self.kwargs))


class LoopCalls:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self.failed: tuple[BaseException, LoopCall] | None = None  # the last call that raised
        self.odd: LoopCall | None = None  # the first in its step whose result has lost or gained an axis
        self.broadcasting: list[LoopCall] = []  # losses whose two tensors differ in shape, yet to be looked into
        self._usual: dict[Any, tuple[list[torch.Size], int | None]] = {}  # the shapes in, and the rank out

    def note(self, function: Any, args: Any, kwargs: Any, inputs: list[torch.Tensor], result: Any, frame: Any) -> None:
        """`frame` is the user's that has made the call."""
        shapes, rank = [tensor.shape for tensor in inputs], result.dim() if isinstance(result, torch.Tensor) else None
        site = _site(function, frame)
        if site not in self._usual:
            self._usual[site] = shapes, rank
            if private.function_named(function) in _BROADCASTING_LOSSES and len(set(shapes[:2])) > 1:
                self.broadcasting.append(self.call(function, args, kwargs, frame))
            return
        usual_shapes, usual_rank = self._usual[site]
        is_first = self.odd is None or self.odd.step != self.timeline.step.number
        if rank != usual_rank and is_first and list(map(len, shapes)) == list(map(len, usual_shapes)):
            self.odd = self.call(function, args, kwargs, frame)

    def call(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> LoopCall:
        usual, _ = self._usual.get(_site(function, frame), (None, None))
        args, kwargs = tree.substitute((args, kwargs), torch.Tensor, torch.Tensor.detach)
        location = stack.location(frame.f_code, frame.f_lasti, frame.f_lineno)
        return LoopCall(
            function,
            args,
            kwargs,
            location,
            usual,
            self.timeline.step.number,
            self.timeline.when(),
            tuple(stack.users_lines(frame)),
        )

    def with_axes_kept(self, function: Any, args: Any, kwargs: Any, frame: FrameType) -> torch.Tensor | None:
        """Stand in for a squeeze that an earlier attempt has blamed. It drops only the axes that it usually drops.

        Another caller of its line may rely on what it does, so that one is left alone.
        """
        usual, _ = self._usual.get(_site(function, frame), (None, None))
        if not usual or tuple(stack.users_lines(frame)) not in self.timeline.orders.kept_axes:
            return None
        tensor = tree.tensors((args, kwargs))[0]
        if tensor.dim() != len(usual[0]):
            return None
        asked = kwargs.get("dim", args[1] if len(args) > 1 else range(tensor.dim()))
        axes = [asked] if isinstance(asked, int) else asked
        return function(tensor, tuple(axis for axis in axes if usual[0][axis] == 1))


def _site(function: Any, frame: FrameType) -> Any:
    return id(frame.f_code), frame.f_lasti, function
