"""Sets of batch sizes that stay small and quick for millions of members."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Set
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .errors import UsageError

LARGEST = 2**24
PAST_THE_LIMIT = f"is past the limit of {LARGEST:,} (2**24)"
Array = NDArray[np.int64]
Mask = NDArray[np.bool_]


class SizeSet(Set[int]):
    """An immutable set of positive sizes that iterates in ascending order."""

    def __init__(self, sizes: Iterable[int] = ()) -> None:
        self._bits: int  # bit n is set when size n is a member
        if isinstance(sizes, SizeSet):
            self._bits = sizes._bits
        elif isinstance(sizes, range) and sizes and sizes.step == 1:
            _require_supported(sizes[0], sizes[-1])
            self._bits = (1 << sizes.stop) - (1 << sizes.start)
        else:
            self._bits = _pack(sizes)

    @classmethod
    def _from_bits(cls, bits: int) -> SizeSet:
        result = cls.__new__(cls)
        result._bits = bits
        return result

    @classmethod
    def _from_iterable(cls, it: Iterable[Any]) -> Any:
        return frozenset(it)

    def array(self) -> Array:
        """The members, ascending."""
        first, last = self.first, self.last
        if len(self) == last - first + 1:
            return np.arange(first, last + 1) if self else np.empty(0, np.int64)
        raw = np.frombuffer(self._bits.to_bytes(last // 8 + 1, "little"), np.uint8)
        return np.flatnonzero(np.unpackbits(raw, bitorder="little").view(bool))

    @property
    def first(self) -> int:
        """The smallest member, or 0."""
        return max((self._bits & -self._bits).bit_length() - 1, 0)

    @property
    def last(self) -> int:
        """The largest member, or 0."""
        return max(self._bits.bit_length() - 1, 0)

    def above(self, size: int) -> SizeSet:
        return self._from_bits(self._bits >> size + 1 << size + 1)

    def up_to(self, size: int) -> SizeSet:
        return self if size >= self.last else self._from_bits(self._bits & (1 << max(size + 1, 0)) - 1)

    def __contains__(self, size: object) -> bool:
        try:
            index = operator.index(size)  # type: ignore[arg-type]
        except TypeError:
            return False
        return 0 < index <= self.last and bool(self._bytes[index >> 3] >> (index & 7) & 1)

    @cached_property
    def _bytes(self) -> bytes:
        return self._bits.to_bytes(self.last // 8 + 1, "little")

    def __iter__(self) -> Iterator[int]:
        return map(int, self.array())

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __bool__(self) -> bool:
        return bool(self._bits)

    def __or__(self, other: Iterable[int]) -> SizeSet:  # type: ignore[override]
        return self._from_bits(self._bits | SizeSet(other)._bits)

    def __and__(self, other: Iterable[int]) -> SizeSet:
        return self._from_bits(self._bits & SizeSet(other)._bits)

    def __sub__(self, other: Iterable[int]) -> SizeSet:
        return self._from_bits(self._bits & ~SizeSet(other)._bits)

    def __eq__(self, other: object) -> bool:
        return self._bits == other._bits if isinstance(other, SizeSet) else super().__eq__(other)

    def __hash__(self) -> int:
        return self._hash_of_bits

    @cached_property
    def _hash_of_bits(self) -> int:
        return hash(self._bits)

    def __reduce__(self) -> tuple[Any, ...]:
        return SizeSet.from_json, (self.to_json(),)

    def __repr__(self) -> str:
        return f"SizeSet({self})"

    def __str__(self) -> str:
        if not self:
            return "none"
        holes = SizeSet(range(self.first, self.last + 1)) - self
        step = holes.above(holes.first).first - holes.first if len(holes) > 1 else self.first - 1
        multiples = range(-(-self.first // max(step, 1)) * step, self.last + 1, max(step, 1))
        if holes and step > 2 and len(self) > 6 and self.first > 1 and holes == SizeSet(multiples):
            return f"above {self.first - 1} unless a multiple of {step}"
        members, gaps = self._compact()
        return _spell(members) + (f" except {_spell(gaps)}" if gaps else "")

    def to_json(self) -> dict[str, Any]:
        """Inclusive `[first, last, step]` triples: the set is `ranges` less `except`."""
        members, holes = ([[r.start, r[-1], r.step] for r in part] for part in self._compact())
        return {"ranges": members, "except": holes}

    @staticmethod
    def from_json(data: dict[str, Any]) -> SizeSet:
        mask = np.zeros(min(max((last for _, last, _ in data["ranges"]), default=0), LARGEST) + 1, bool)
        for key, value in (("ranges", True), ("except", False)):
            for first, last, step in data[key]:
                _require_supported(first, last)
                mask[first : last + 1 : step] = value
        return SizeSet(np.flatnonzero(mask))

    def _compact(self) -> tuple[list[range], list[range]]:
        """The shorter of two spellings: the members, or their span less the holes in it."""
        if not self:
            return [], []
        span = range(self.first, self.last + 1)
        members, holes = _progressions(self.array()), _progressions((SizeSet(span) - self).array())
        return ([span], holes) if len(holes) + 1 < len(members) and 2 * len(self) > len(span) else (members, [])


def union(sets: Iterable[SizeSet]) -> SizeSet:
    result = SizeSet()
    for sizes in sets:
        result |= sizes
    return result


def from_mask(mask: Mask) -> SizeSet:
    """The first entry stands for 1."""
    result = SizeSet()
    result._bits = int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little") << 1
    return result


def to_mask(sizes: SizeSet, length: int) -> Mask:
    raw = np.frombuffer((sizes._bits >> 1).to_bytes(length // 8 + 1, "little"), np.uint8)
    return np.unpackbits(raw, count=length, bitorder="little").view(bool)


def _require_supported(smallest: int, largest: int) -> None:
    if smallest < 1:
        raise UsageError(f"batch sizes must be positive, got {smallest}: pass sizes from 1 up, such as batch=256")
    require_within_limit(largest, "batch")


def require_within_limit(size: int, name: str) -> None:
    """`name` is that of the argument, for the error."""
    if size > LARGEST:
        raise UsageError(f"{name} size {size:,} {PAST_THE_LIMIT}: pass a smaller range")


def _pack(sizes: Iterable[int]) -> int:
    if isinstance(sizes, range) and sizes:
        _require_supported(*sorted((sizes[0], sizes[-1])))
        sizes = np.arange(sizes.start, sizes.stop, sizes.step)
    values = sizes if isinstance(sizes, np.ndarray) else np.array(list(sizes))
    if not len(values):
        return 0
    _require_supported(int(values.min()), int(values.max()))
    mask = np.zeros(int(values.max()) + 1, bool)
    mask[values] = True
    return int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little")


def _progressions(values: Array) -> list[range]:
    """Cover ascending values with few arithmetic progressions."""
    gaps = np.diff(values)
    changes = np.flatnonzero(gaps[1:] != gaps[:-1]) + 1
    if len(changes) > 16 and (periodic := _periodic(values, gaps)):
        return periodic
    found, start = [], 0
    for end in [*changes.tolist(), len(gaps)]:  # the gaps are equal up to values[end]
        if end - start >= 2:
            found.append(range(int(values[start]), int(values[end]) + 1, int(gaps[start])))
            start = end + 1
        elif start < end:
            found.append(range(int(values[start]), int(values[start]) + 1))
            start = end
    return found + [range(v, v + 1) for v in values[start:].tolist()]


def _periodic(values: Array, gaps: Array) -> list[range] | None:
    """Interleaved progressions, where the later gaps repeat in a cycle."""
    tail = gaps[len(gaps) // 2 :][-4096:]
    for cycle in range(2, len(tail) // 2 + 1):
        if np.array_equal(tail[cycle:], tail[:-cycle]) and tail[-cycle:].min() != tail[-cycle:].max():
            irregular = np.flatnonzero(gaps[cycle:] != gaps[:-cycle])
            start = int(irregular[-1]) + 1 if len(irregular) else 0
            period = int(tail[-cycle:].sum())
            cycles = [range(v, int(values[-1]) + 1, period) for v in values[start : start + cycle].tolist()]
            return _progressions(values[:start]) + cycles
    return None


def _spell(ranges: list[range]) -> str:
    parts = []
    for r in ranges[:8]:
        if len(r) <= (2 if r.step == 1 else 3):
            parts.append(", ".join(map(str, r)))
        elif r.step == 1:
            parts.append(f"{r[0]} to {r[-1]}")
        else:
            parts.append(f"{r[0]}, {r[1]}, … {r[-1]} (every {_ordinal(r.step)})")
    rest = sum(map(len, ranges[8:]))
    return ", ".join(parts) + (f" and {rest} more up to {max(r[-1] for r in ranges)}" if rest else "")


def _ordinal(n: int) -> str:
    return f"{n}{'th' if n % 100 in (11, 12, 13) else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"
