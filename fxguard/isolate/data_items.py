"""Copies of a data set's long containers, which copy an item only when it is read.

Most steps that reach a data set only ask for its length, and copying every sample for each run would cost too much. A
step that mines hard examples reads a few samples, and `__getitem__` may change those in place.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from ..core.dict_view import DictView

#: Gives a run's own version of an item.
Own = Callable[[Any], Any]


def copy_on_reading(container: Any, copy_item: Own) -> Any:
    """Copy a list, tuple, deque or dict. `copy_item` must give the same copy each time that it gets the same item."""
    kind = type(container)
    result: Any = _Deque(container, container.maxlen) if kind is deque else _CLASSES[kind](container)

    @functools.cache
    def original_ids() -> set[int]:
        return set(map(id, container.values() if kind is dict else container))

    def own(item: Any) -> Any:
        """Return the run's own copy of an item. An item that the run has put in is its own already."""
        return copy_item(item) if id(item) in original_ids() else item

    result.own = own
    return result


class _Sequence:
    __slots__ = ()
    own: Own
    plain: Any  # the built-in class

    def __getitem__(self, index: Any) -> Any:
        found = self.plain.__getitem__(self, index)
        return self.plain(map(self.own, found)) if isinstance(index, slice) else self.own(found)

    def __iter__(self) -> Iterator[Any]:
        return map(self.own, self.plain.__iter__(self))

    def __reversed__(self) -> Iterator[Any]:
        return map(self.__getitem__, reversed(range(self.plain.__len__(self))))

    def __add__(self, other: Any) -> Any:
        return self.plain(self) + other

    def __mul__(self, times: Any) -> Any:
        return self.plain(self) * times

    __rmul__ = __mul__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self.plain, (list(self),)


class _Tuple(_Sequence, tuple[Any, ...]):
    plain = tuple

    def __radd__(self, other: Any) -> Any:
        return other + tuple(self) if isinstance(other, tuple) else NotImplemented


class _List(_Sequence, list[Any]):
    plain = list

    def __radd__(self, other: Any) -> Any:
        """Copy every item, and leave the sum to Python, since `other += self` comes here too and must work in place."""
        self[:] = list(self)
        return NotImplemented

    def pop(self, index: Any = -1) -> Any:
        return self.own(super().pop(index))

    def copy(self) -> list[Any]:
        return list(self)


class _Deque(_Sequence, deque[Any]):
    plain = deque

    def pop(self) -> Any:  # type: ignore[override]  # as deque itself does
        return self.own(super().pop())

    def popleft(self) -> Any:
        return self.own(super().popleft())

    def copy(self) -> Any:
        return deque(self, self.maxlen)

    __copy__ = copy


class _Dict(DictView):
    own: Own

    def __getitem__(self, key: Any) -> Any:
        return self.own(super().__getitem__(key))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return self.own(super().setdefault(key, default))

    def pop(self, key: Any, *default: Any) -> Any:
        return self.own(super().pop(key, *default))

    def popitem(self) -> tuple[Any, Any]:
        key, item = super().popitem()
        return key, self.own(item)


_CLASSES: dict[type, Any] = {tuple: _Tuple, list: _List, dict: _Dict}
