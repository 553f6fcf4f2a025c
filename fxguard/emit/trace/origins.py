"""Note where in the Python code each node comes from, while a forward is traced."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import CodeType, FrameType

from torch import fx

from ...core.location import Location
from ...repair import Site
from ..calls import nested_code
from ..sites import Frame, steps_of
from .traced import Traced


class Origins:
    def __init__(self, traced: Traced) -> None:
        self.traced = traced
        self.codes: dict[int, str | None] = {}  # what runs on stand-ins, with its name if it is a method of the class

    def enter(self, code: CodeType, method: str | None) -> None:
        """This code is about to run on stand-ins, so neither it nor the call of it will be a node."""
        if frames := self.frames():
            self.traced.inlined.update([self._site(frames), Site("", method)])
        self.codes.update({id(inner): None for inner in nested_code(code)})
        self.codes[id(code)] = method

    def frames(self) -> list[Frame]:
        """Those that run on stand-ins, innermost first."""
        frames = []
        frame: FrameType | None = sys._getframe(1)
        while frame is not None:
            if id(frame.f_code) in self.codes:
                frames.append((frame, frame.f_lasti, frame.f_lineno))
            frame = frame.f_back
        return frames

    def add(self, node: fx.Node) -> None:
        frames = self.frames()
        self.traced.nodes.setdefault(self._site(frames), []).append(node)
        file = frames[-1][0].f_code.co_filename
        self.traced.lines[node.name] = next(line for frame, _, line in frames if frame.f_code.co_filename == file)
        node.stack_trace = "".join(_frame_text(frame.f_code, line) for frame, _, line in reversed(frames))

    def remove(self, node: fx.Node) -> None:
        for nodes in self.traced.nodes.values():
            if node in nodes:
                nodes.remove(node)

    def _site(self, frames: Sequence[Frame]) -> Site:
        """The site that a run of the model gives this call: it starts at the innermost method."""
        methods = [self.codes[id(frame.f_code)] for frame, _, _ in frames]
        depth = next(i for i, method in enumerate(methods) if method)
        return Site("", methods[depth], steps_of(frames[: depth + 1][::-1]))


def _frame_text(code: CodeType, line: int) -> str:
    text = Location(code.co_filename, line).text().strip()
    return f'  File "{code.co_filename}", line {line}, in {code.co_name}\n    {text}\n'
