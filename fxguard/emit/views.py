"""What a patched module holds in place of the original's tables, so that an edit to one leaves the other alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core import private
from ..core.dict_view import DictView
from .identity import AsOriginal


class BufferView(DictView):
    """The buffers of a patched module: the original's, apart from those that an edit has added, removed or reshaped.

    `Module.to` and many forwards replace a buffer rather than write to it, so sharing the tensors is not enough.
    """

    def __init__(self, original: dict[str, Tensor | None]) -> None:
        super().__init__(original.items())
        self.original = original
        self.linked = set(original)  # the names whose values are the original's

    def __getitem__(self, name: str) -> Tensor | None:
        is_linked = name in self.linked and name in self.original
        return self.original[name] if is_linked else dict.__getitem__(self, name)

    def __setitem__(self, name: str, buffer: Tensor | None) -> None:
        if name in self.linked and _is_an_update(self.original.get(name), buffer, private.buffer_setter()):
            self.original[name] = buffer
        else:
            self.linked.discard(name)
        dict.__setitem__(self, name, buffer)

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self, name)
        self.linked.discard(name)


def _is_an_update(old: Tensor | None, new: Tensor | None, setter: str) -> bool:
    """Whether both modules should get the new value, as from `to` or a forward, but not from an edit."""
    if setter == private.REGISTRATION:
        return False
    if old is None or new is None:
        return False
    if old.is_meta != new.is_meta:  # such a move replaces the parameters too, so it parts the two models
        return False
    return setter == private.CONVERSION or (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)


class InheritedHook:
    """A hook of the original module, on the patched one. The handle that removes it there silences it here too."""

    def __init__(self, hook: Callable[..., Any], table: dict[int, Any], key: int) -> None:
        self.hook, self.table, self.key = hook, table, key

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs) if self.key in self.table else None

    @staticmethod
    def unwrap_all(hooks: dict[int, Any]) -> None:
        """Leave a table with the hooks that are still in force, as they were registered."""
        for key, hook in list(hooks.items()):
            if isinstance(hook, InheritedHook) and hook.key in hook.table:
                hooks[key] = hook.hook.hook if isinstance(hook.hook, AsOriginal) else hook.hook
            elif isinstance(hook, InheritedHook):
                del hooks[key]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and saved models have no tie to the original, and take nothing of it along."""
        return InheritedHook, (self.hook, dict.fromkeys(self.table.keys() & {self.key}), self.key)
