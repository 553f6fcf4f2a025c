"""Use a loader's data set, collate function and sampler so that nothing in them changes.

That is done in a child process, as by the loader's own workers. Where no child will do, it is done on whole copies.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar

from ... import confine
from ...errors import UsageError
from ...isolate.weights import Weights
from . import child
from .child import Child, Tell
from .copies import Parts, Unconfinable, parts_for_a_child, parts_for_this_process

T = TypeVar("T")


class Reader:
    """Make it inside `sandbox.isolated`, with which it ends."""

    def __init__(
        self, loader: Any, setup: Callable[[Parts, Tell], Callable[..., Any]], show: Tell | None = None
    ) -> None:
        """`setup` is given the copies, and gives the function that answers each call. `show` hears what it tells."""
        room = confine.current()
        assert room is not None
        self.loader, self.setup, self.room = loader, setup, room
        self.show: Tell = show or (lambda _: None)
        self._child: Child | None = None
        self._written: set[int] = set()  # see Weights
        self._local: tuple[Weights, Parts, Callable[..., Any]] | None = None
        parts = parts_for_a_child(loader)
        if parts and child.IS_POSSIBLE:
            with contextlib.suppress(child.Unfit):
                self._child = Child(functools.partial(self._set_up_child, parts))
        room.cleanup.callback(self.close)

    def _set_up_child(self, parts: Parts, tell: Tell) -> Callable[..., Any]:
        answer = self.setup(parts, tell)

        def bound_answer(*args: Any) -> Any:
            with parts.bound():
                return answer(*args)

        return bound_answer

    def call(self, *args: Any) -> Any:
        try:
            with confine.inside(self.room):
                return self._call_in_child(args) if self._child else self._call_here(args)
        except confine.Refused as refusal:
            self.room.refusal = ""  # it is told here
            raise Unconfinable(str(refusal)) from None

    def _call_in_child(self, args: tuple[Any, ...]) -> Any:
        assert self._child is not None
        try:
            return self._child.call(args, self.show)
        except child.Unfit as error:
            self.close()
            if isinstance(error, child.Died) and self.loader.num_workers:  # it is meant to work in a child
                raise UsageError("reading the loader's data kills the process that reads it") from None
        return self._call_here(args)

    def _call_here(self, args: tuple[Any, ...]) -> Any:
        """Answer a call on copies in this process. If it writes to a tensor that was only lent, it starts again."""
        while True:
            if self._local is None:
                weights = Weights(self._written)
                parts = parts_for_this_process(self.loader, weights)
                self._local = weights, parts, self.setup(parts, self.show)
            weights, parts, answer = self._local
            try:
                with parts.bound(), weights.guarded():
                    result = answer(*args)
                if not weights.spoilt:
                    return result
            except UsageError:
                if not weights.spoilt:
                    raise
            self._local = None

    def close(self) -> None:
        if self._child:
            self._child.close()
        self._child = self._local = None


def read_once(loader: Any, work: Callable[[Parts, Tell], T], show: Tell | None = None) -> T:
    """Return what `work` gives for copies that serve nothing else."""
    reader = Reader(loader, lambda parts, tell: functools.partial(work, parts, tell), show)
    with contextlib.closing(reader):
        return reader.call()
