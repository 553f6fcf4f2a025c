"""A base for a dict whose values must all be read through its own `__getitem__`."""

from __future__ import annotations

from typing import Any


class DictView(dict[Any, Any]):
    """The methods of `dict` read its storage directly, and so miss a subclass's `__getitem__`. These do not."""

    def __iter__(self) -> Any:
        return dict.__iter__(self)  # overriding this makes `dict(view)` read through `__getitem__`

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A copy or a pickle is a plain dict."""
        return dict, (), None, None, iter(self.items())
