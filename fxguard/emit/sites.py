"""From frames of the Python stack to the steps of a `Site`."""

from __future__ import annotations

from collections.abc import Sequence
from types import CodeType, FrameType

from ..repair import CallStep
from .calls import call_at, nested_code

Frame = tuple[FrameType, int, int]  # with the offset and line it is at, which a traceback holds apart from it


def home_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


def steps_of(frames: Sequence[Frame]) -> tuple[CallStep, ...]:
    """One step for each function, outermost first. Lambdas and comprehensions count as the function around them."""
    steps: list[tuple[CodeType, CallStep]] = []
    for frame, offset, line in frames:
        outer = code = frame.f_code
        for i, (earlier, _) in enumerate(steps):
            if any(inner is code for inner in nested_code(earlier)) and earlier is not code:
                outer = earlier
                del steps[i:]
                break
        call = call_at(outer, code, offset)
        steps.append((outer, CallStep(home_of(frame), outer.co_name, call, 0 if call else line)))
    return tuple(step for _, step in steps)
