"""Spell axes, lengths and split calls in an edit, and find every instance of its line."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from . import Call, Edit, Study, Written
from .rows import Rows

T = TypeVar("T")


def instances(study: Study, call: Call) -> Iterator[tuple[Study, Call]]:
    """Each call that the same piece of source makes, in any module, run and mode, with the study that has it."""
    place = call.location, call.location.span
    yield study, call
    for mode in study.modes if study.grid is None else [study]:
        yield from ((mode, other) for other in mode.calls(call.name) if (other.location, other.location.span) == place)


def one_for_all(wishes: Sequence[Sequence[T]], spell: Callable[[T], str]) -> T:
    """The first spelling that suits every instance of a line. Each lists those that suit it, the best first."""
    for spelling in wishes[0]:
        if all(spelling in others for others in wishes):
            return spelling
    wanted = dict.fromkeys(spell(spellings[0]) for spellings in wishes)
    raise Edit.conflict(" and ".join(wanted))


def spellings(axis: int, rank: int) -> list[int]:
    """People count to the last axis from the end, and to any other from the start."""
    return [-1, axis] if axis == rank - 1 else [axis, axis - rank]


def length(tensor: Written, axis: int) -> Written:
    return tensor.then(f".size({axis})")


def position(call: Call, value: object) -> int:
    """Of a tensor among the call's positional arguments."""
    for index, argument in enumerate(call.args):
        if argument is value:
            return index
    raise LookupError("the tensor is no argument of its own")


def functional(written: Written) -> str:
    """What the file calls `torch.nn.functional`."""
    return "F" if "F" in written.imports else "nn.functional" if "nn" in written.imports else "torch.nn.functional"


def in_pieces(call: Call | None, rows: Rows | None, most: int, words: str) -> list[Edit]:
    """A kernel's call as a loop over pieces of its rows."""
    if call is None or rows is None or rows.counts or rows.results != (0,):
        return []

    def write(written: Written) -> str:
        names = [f"part{number}" for number in range(1, len(rows.axes) + 1)] if len(rows.axes) > 1 else ["part"]
        pieces, inner = [], written
        for name, (key, axis) in zip(names, rows.axes.items(), strict=True):
            place = (key, "") if isinstance(key, int) else (-1, key)
            size = most * rows.multiples.get(key, 1)
            pieces.append(str(written.operand(*place).then(f".split({size}, {axis})" if axis else f".split({size})")))
            inner = inner.with_operand(*place, name)
        source = f"zip({', '.join(pieces)})" if len(pieces) > 1 else pieces[0]
        return f"torch.cat([{inner} for {', '.join(names)} in {source}])"

    return [Edit(call, write, words)]
