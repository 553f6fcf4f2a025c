"""What a patched module holds in place of the original's tables, so that an edit to one leaves the other alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import private


class BufferView(dict[str, Tensor | None]):
    """The buffers of a patched module. The two modules have the same values, and each has its own set of names.

    `Module.to` and many forwards replace a buffer rather than write to it, so sharing the tensors is not enough.
    """

    def __init__(self, original: dict[str, Tensor | None]) -> None:
        super().__init__(original.items())
        self.original = original
        self.linked = {name for name, buffer in original.items() if buffer is not None}

    def __getitem__(self, name: str) -> Tensor | None:
        own = dict.__getitem__(self, name)
        theirs = self.original.get(name) if name in self.linked else None
        return theirs if _are_alike(theirs, own) else own

    def __setitem__(self, name: str, buffer: Tensor | None) -> None:
        theirs = self.original.get(name) if name in self.linked else None
        if theirs is not None and _is_an_update(theirs, buffer, private.buffer_setter()):
            self.original[name] = buffer
        else:
            self.linked.discard(name)
        dict.__setitem__(self, name, buffer)

    def __delitem__(self, name: str) -> None:
        dict.__delitem__(self, name)
        self.linked.discard(name)

    def __iter__(self) -> Any:
        return dict.__iter__(self)  # overriding this makes `dict(view)` read through `__getitem__`

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def copy(self) -> dict[str, Tensor | None]:
        return {name: self[name] for name in self}

    def items(self) -> Any:
        return self.copy().items()

    def values(self) -> Any:
        return self.copy().values()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


def _are_alike(a: Tensor | None, b: Tensor | None) -> bool:
    if a is None or b is None:
        return False
    # A move to or from the meta device replaces the parameters too, so it parts the two models.
    return a is b or is_lazy(a) or is_lazy(b) or (a.shape == b.shape and a.is_meta == b.is_meta)


def _is_an_update(old: Tensor, new: Tensor | None, setter: str) -> bool:
    """Whether both modules should get the new value, as from `to` or a forward, but not from an edit."""
    if new is None or setter == "register_buffer" or not _are_alike(old, new):
        return False
    return setter == "_apply" or (old.dtype == new.dtype and old.device == new.device)


class InheritedHook:
    """A hook of the original module, on the patched one. The handle that removes it there silences it here too."""

    def __init__(self, hook: Callable[..., Any], table: dict[int, Any], key: int) -> None:
        self.hook, self.table, self.key = hook, table, key

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.hook(*args, **kwargs) if self.key in self.table else None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Copies and saved models have no tie to the original, and take nothing of it along."""
        return InheritedHook, (self.hook, dict.fromkeys(self.table.keys() & {self.key}), self.key)
