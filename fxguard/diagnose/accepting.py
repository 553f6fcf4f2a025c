"""Match faults with the acceptances that a job was given, and with the comments in its source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import nn

from ..contract import syntax
from ..contract.faults import Fault, Rule
from ..core.code import is_users_file
from ..core.location import Location
from ..repair import Function, Repair
from ..source import acceptances
from ..source.acceptances import Acceptance
from .places import Places


class Bypass(Repair):
    """Holds a fault's `bypass` in a plan. It serves to look behind the fault, and is never delivered."""

    compared_with = "the same stand-in for an accepted finding"

    def __init__(self, inner: Repair) -> None:
        self.inner = inner

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self.inner(module, call, *args, **kwargs)

    reference = __call__


class Accepting:
    """`given` are meant for this model. `shared` are the project's, for any model."""

    def __init__(self, places: Places, given: Sequence[Acceptance], shared: Sequence[Acceptance]) -> None:
        self.places, self.given, self.shared = places, given, shared

    def of(self, rule: Rule, fault: Fault, module: str) -> tuple[Acceptance, ...]:
        """Return the acceptances of a fault. `module` is its path as the report gives it."""
        place = self.places.of(fault)
        lines = {place.location}
        for expression in filter(None, (place.expression, place.constructor, place.built)):
            # A formatter leaves the comment after the bracket that closes the call.
            lines |= {expression.location, Location(expression.file.path, syntax.last_line(expression.node))}
        comments = [comment for file in sorted({line.file for line in lines}) for comment in _comments(file)]
        candidates = [*(comment for comment in comments if comment.comment in lines), *self.given, *self.shared]
        return tuple(each for each in candidates if each.covers((rule.code, rule.name), module))

    def unmatched(self, matched: Iterable[Acceptance], used: Iterable[Location]) -> list[Acceptance]:
        """Return the acceptances that were meant for this model and match nothing.

        `used` are lines of the model. A comment in another class or function may be meant for another model.
        """
        lines: dict[str, set[int]] = {}
        for location in used:
            lines.setdefault(location.file, set()).add(location.line)
        comments = [comment for file in sorted(lines) for comment in _comments_near(file, lines[file])]
        known = set(matched)
        return [each for each in (*self.given, *comments) if each not in known]


def _comments(path: str) -> Sequence[Acceptance]:
    text = syntax.text_of(path)
    return acceptances.comments(path, text) if "fxguard" in text.lower() and syntax.read(path) else ()


def _comments_near(path: str, lines: set[int]) -> Iterator[Acceptance]:
    comments = _comments(path)
    file = syntax.read(path) if comments and is_users_file(path) else None
    for statement in file.tree.body if file else ():
        own = range(syntax.first_line(statement), syntax.last_line(statement) + 1)
        if lines.intersection(own):
            yield from (comment for comment in comments if comment.comment and comment.comment.line in own)
