"""What a graph takes for granted. While one of these does not hold, the Python forward runs instead."""

from __future__ import annotations

from typing import Any

from torch import nn

from .scan import Untraceable

#: `self` or a parameter, and the attributes that are taken from it, such as ("self", "downsample").
Chain = tuple[str, ...]


class Assumptions:
    """Each is a Python condition, which may name `objects`."""

    def __init__(self) -> None:
        self.about_module: dict[str, None] = {}  # in terms of `self`
        self.about_arguments: dict[str, None] = {}  # in terms of the forward's parameters
        self.objects: dict[str, Any] = {}
        self.touched: set[Chain] = set()  # what the forward has so far handed to code that may change it

    def name_for(self, value: Any) -> str:
        """What a condition calls this very object."""
        name = next((name for name, other in self.objects.items() if other is value), None)
        name = name or f"_fxguard_object_{len(self.objects)}"
        self.objects[name] = value
        return name

    def add(self, chain: Chain, start: str, rest: str = "") -> None:
        """The condition is `start`, which has `{}` for what the chain leads to, and then `rest`."""
        conditions = self.about_module if chain[0] == "self" else self.about_arguments
        conditions[f"{start.format(_spell(chain))} {rest}".rstrip()] = None

    def add_if_untouched(self, chain: Chain, start: str, rest: str = "") -> None:
        """For what a call can change, since conditions are tested before the forward starts."""
        if any(chain[:length] in self.touched for length in range(1, len(chain) + 1)):
            raise Untraceable(f"depends on `{'.'.join(chain)}`, which an earlier call may have changed")
        self.add(chain, start, rest)

    def hold_for(self, module: nn.Module) -> bool:
        try:
            return all(eval(condition, {**self.objects, "self": module}) for condition in self.about_module)
        except (AttributeError, KeyError):  # what it speaks of has been removed
            return False


def _spell(chain: Chain) -> str:
    text = chain[0]
    for name in chain[1:]:
        text = f"{text}.{name}" if name.isidentifier() else f"getattr({text}, {name!r})"
    return text
