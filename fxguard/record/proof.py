"""What one symbolic run shows: the points that take its path, and where each of the others leaves it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from ..contract.points import Points, union_of
from ..contract.records import Call, Case, Trace
from ..repair import Site


class Exit(NamedTuple):
    """The points that fail one condition of a path."""

    points: Points
    raises_in: Call | None  # None if they only take another path


@dataclass(frozen=True, eq=False)
class Proof:
    trace: Trace
    hint: Case  # the point whose choices the run has followed
    among: Points  # those that its conditions were tested at
    exits: tuple[Exit, ...] = ()  # in the order of the run
    ruled: frozenset[Call] = frozenset()  # the calls whose result a shape rule gave
    declined: Mapping[str, str] = field(default_factory=dict)  # by op, why its shape rule was not used
    work: int = 0  # see Policy.formula_work
    pins_an_axis: bool = False  # the code has fixed one to its size at `hint`, so that its lengths are plain numbers

    @cached_property
    def points(self) -> Points:
        """The points that take the whole path."""
        return self.among - union_of(each.points for each in self.exits)

    @cached_property
    def raising(self) -> dict[Call, Points]:
        """For each call, the points that follow the path as far as that call, and raise in it."""
        left, found = self.among, dict[Call, Points]()
        for points, call in self.exits:
            if call is not None and left & points:
                found[call] = (left & points) | found.get(call, left.none)
            left -= points
        return found

    @cached_property
    def reached(self) -> Points:
        """The points whose outcome the run shows, whether they work or raise."""
        return self.points | union_of(self.raising.values())

    def past(self, sites: Collection[Site]) -> Proof:
        """Return the proof as if the calls at these sites never raised, which is what a repair there is for."""
        exits = [each for each in self.exits if each.raises_in is None or each.raises_in.site not in sites]
        return replace(self, exits=tuple(exits))
