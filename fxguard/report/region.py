"""A set of points that knows its grid, and how a person would say it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..grid import BATCH_AXIS, Axis, Grid, Point, spell_point
from ..sizes import Mask, SizeSet

Box = dict[str, SizeSet]  # all points that have one of these sizes on each of these axes

_MOST_BOXES = 3  # in one sentence
_MOST_POWER = 3  # as of the side of a volume
_LONGEST_PERIOD = 64
_MOST_REMAINDERS = 4


@dataclass(frozen=True, repr=False)
class Region:
    """Points of the batch and the other axes. Ask it as in `{"batch": 1, "side": 32} in region`."""

    grid: Grid
    points: SizeSet

    def __contains__(self, point: Point) -> bool:
        return self.grid.number({**self.grid.example_lengths, **point}) in self.points

    def __len__(self) -> int:
        return len(self.points)

    def __repr__(self) -> str:
        return f"Region({describe(self, Region(self.grid, self.grid.everything))})"

    def sizes(self, axis: str) -> SizeSet:
        """The sizes that this axis has among the points."""
        return self.grid.sizes_on(axis, self.points)

    def to_json(self) -> dict[str, Any]:
        return {
            "axes": [{"name": a.name, "sizes": a.sizes.to_json(), "example": a.example} for a in self.grid.axes],
            "boxes": [{name: sizes.to_json() for name, sizes in box.items()} for box in _boxes(self.grid, self.points)],
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> Region:
        grid = Grid(tuple(Axis(a["name"], SizeSet.from_json(a["sizes"]), a["example"]) for a in data["axes"]))
        mask = np.zeros(grid.shape, bool)
        for box in data["boxes"]:
            sides = (np.isin(axis.sizes.array(), SizeSet.from_json(box[axis.name]).array()) for axis in grid.axes)
            mask[np.ix_(*sides)] = True
        return Region(grid, grid.points(mask))


def _boxes(grid: Grid, points: SizeSet) -> Iterator[Box]:
    """They do not overlap, and each names every axis."""

    def split(mask: Mask, axes: tuple[Axis, ...]) -> Iterator[Box]:
        if not axes:
            yield {}
            return
        alike: dict[bytes, list[int]] = {}
        for position in np.flatnonzero(mask.reshape(len(mask), -1).any(1)).tolist():
            alike.setdefault(mask[position].tobytes(), []).append(position)
        sizes = axes[0].sizes.array()
        for positions in alike.values():
            yield from (
                {axes[0].name: SizeSet(sizes[positions]), **rest} for rest in split(mask[positions[0]], axes[1:])
            )

    return split(grid.mask(points), grid.axes)


def describe(region: Region, checked: Region) -> str:
    """As in "at batch 1 when side is at most 32". It says nothing about points that were not checked."""
    grid, points, care = region.grid, region.points, checked.points
    if not points or not care - points:
        return "at every size checked" if points else "nowhere"
    if text := _as_one_box(grid, points, care) or _as_a_product(grid, points, care):
        return text
    clauses = []
    for name in grid.names:  # first the sizes of one axis that fail whatever the others are
        if whole := grid.sizes_on(name, points) - grid.sizes_on(name, care - points):
            clauses.append(_clause(grid, {name: whole}, care))
            slab = grid.box({name: whole})
            points, care = points - slab, care - slab
    if points:
        clauses += _the_rest(grid, points, care, is_all=not clauses)
    return ", and ".join(clauses)


def _the_rest(grid: Grid, points: SizeSet, care: SizeSet, is_all: bool) -> list[str]:
    if text := _as_one_box(grid, points, care):
        return [text]
    boxes = list(itertools.islice(_boxes(grid, points), _MOST_BOXES + 1))
    if len(boxes) <= _MOST_BOXES:
        return [_as_one_box(grid, grid.box(box), care) for box in boxes]
    first = spell_point(grid.point(points.first))
    return [f"at {len(points):,} {'' if is_all else 'more '}points, of which the first is {first}"]


def _as_one_box(grid: Grid, points: SizeSet, care: SizeSet) -> str:
    """With as few axes as will do."""
    for count in range(1, len(grid.names) + 1):
        for names in itertools.combinations(grid.names, count):
            box = {name: grid.sizes_on(name, points) for name in names}
            if grid.box(box) & care == points:
                return _clause(grid, box, care)
    return ""


def _as_a_product(grid: Grid, points: SizeSet, care: SizeSet) -> str:
    """A kernel's limit is on a product of sizes."""
    inside, outside = grid.mask(points), grid.mask(care - points)
    choices = [(1, 0) if name == BATCH_AXIS else range(1, _MOST_POWER + 1) for name in grid.names]
    for powers in itertools.product(*choices):
        factors = [name for name, power in zip(grid.names, powers, strict=True) for _ in range(power)]
        product = np.broadcast_to(math.prod(grid.coordinates[name].astype(float) for name in factors), grid.shape)
        if product[inside].min() > product[outside].max():
            return f"when {' × '.join(factors)} is at least {int(product[inside].min()):,}"
        if product[inside].max() < product[outside].min():
            return f"when {' × '.join(factors)} is at most {int(product[inside].max()):,}"
    return ""


def _clause(grid: Grid, box: Box, care: SizeSet) -> str:
    parts, joint = [], "when"
    for name, sizes in box.items():
        if name == BATCH_AXIS:
            text = str(sizes)
            parts.append(f"at batch {'sizes ' if text.startswith('above') else ''}{text}")
            continue
        holds, what = _condition(sizes, grid.sizes_on(name, care))
        is_alone = joint == "when" and name == list(box)[-1]
        if holds:
            parts.append(f"{joint} {name} is {what}")
        else:
            parts.append(f"unless {name} is {what}" if is_alone else f"{joint} {name} is not {what}")
        joint = "and"
    return " ".join(parts)


def _condition(sizes: SizeSet, checked: SizeSet) -> tuple[bool, str]:
    """Words that follow "side is", and whether they are true of these sizes or of the others."""
    others = checked - sizes
    if len(sizes) == 1 or not others:
        return True, str(sizes)
    if sizes.last < others.first:
        return True, f"at most {sizes.last}"
    if sizes.first > others.last:
        return True, f"at least {sizes.first}"
    for holds, chosen in ((False, others), (True, sizes)):
        if text := _as_multiples(chosen, checked) or _as_a_run(chosen, checked):
            return holds, text
    for holds, chosen in sorted(((False, others), (True, sizes)), key=lambda pair: len(pair[1])):
        if text := _as_remainders(chosen, checked):
            return holds, text
    return min(((True, str(sizes)), (False, str(others))), key=lambda pair: len(pair[1]))


def _as_a_run(sizes: SizeSet, checked: SizeSet) -> str:
    if sizes != checked.up_to(sizes.last).above(sizes.first - 1):
        return ""
    return " or ".join(map(str, sizes)) if len(sizes) <= 2 else f"from {sizes.first} to {sizes.last}"


def _as_multiples(sizes: SizeSet, checked: SizeSet) -> str:
    if len(sizes) > 2 and sizes.first == 1 and (text := _as_multiples(sizes.above(1), checked)):
        return f"1 or {text}"  # a length of one broadcasts, and so often works
    step = int(np.gcd.reduce(sizes.array()))
    return _as_a_cycle(sizes, checked, step, [0]) if step > 1 and len(sizes) > 1 else ""


def _as_remainders(sizes: SizeSet, checked: SizeSet) -> str:
    for period in range(2, min(_LONGEST_PERIOD, (sizes.last - sizes.first) // 2) + 1):
        remainders = np.unique(sizes.array() % period).tolist()
        recur = len(sizes) >= 2 * len(remainders)  # any few sizes have some remainders
        if recur and len(remainders) <= _MOST_REMAINDERS and (text := _as_a_cycle(sizes, checked, period, remainders)):
            return text
    return ""


def _as_a_cycle(sizes: SizeSet, checked: SizeSet, period: int, remainders: list[int]) -> str:
    values = checked.array()
    cycle = SizeSet(values[np.isin(values % period, remainders)])
    if cycle == checked or not _as_a_run(sizes, cycle):
        return ""
    text = f"a multiple of {period}"
    if remainders != [0]:
        text = "odd" if period == 2 else f"{text} plus {' or '.join(map(str, remainders))}"
    start = f" from {sizes.first}" if sizes.first > cycle.first else ""
    end = f" up to {sizes.last}" if sizes.last < cycle.last else ""
    return f"{text}{',' if remainders != [0] and (start or end) else ''}{start}{end}"
