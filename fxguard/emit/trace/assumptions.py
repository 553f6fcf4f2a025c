"""What a graph takes for granted. While one of these does not hold, the Python forward runs instead."""

from __future__ import annotations

import copy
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
        self.last_call = ""  # the name of the latest node that runs code which the tracer does not see
        #: Such code may change anything. So by that node's name, the conditions to test again after it, with subjects.
        self.after_calls: dict[str, dict[str, str]] = {}

    def name_for(self, value: Any) -> str:
        """What a condition calls this very object."""
        name = next((name for name, other in self.objects.items() if other is value), None)
        name = name or f"_fxguard_object_{len(self.objects)}"
        self.objects[name] = value
        return name

    def add(self, chain: Chain, start: str, rest: str = "") -> str:
        """The condition is `start`, which has `{}` for what the chain leads to, and then `rest`."""
        conditions = self.about_module if chain[0] == "self" else self.about_arguments
        condition = f"{start.format(_spell(chain))} {rest}".rstrip()
        conditions[condition] = None
        return condition

    def add_if_untouched(self, chain: Chain, start: str, rest: str = "") -> None:
        """For what a call can change, since conditions are tested before the forward starts."""
        if any(chain[:length] in self.touched for length in range(1, len(chain) + 1)):
            raise _may_have_changed(chain)
        condition = self.add(chain, start, rest)
        if chain[0] == "self":
            self.test_again(condition, ".".join(chain))

    def add_equal(self, chain: Chain, value: Any) -> None:
        if self.last_call and type(value) is list and not value:  # it is there to be filled, by a child or a hook
            raise _may_have_changed(chain)
        known = self.name_for(copy.deepcopy(value))
        self.add_if_untouched(chain, f"{self.name_for(_is_same_literal)}({{}},", f"{known})")

    def add_method(self, cls: type, name: str) -> None:
        """That nobody has patched the class."""
        self.about_module[f"{self.name_for(cls)}.{name} is {self.name_for(getattr(cls, name))}"] = None

    def test_again(self, condition: str, subject: str) -> None:
        if self.last_call:
            self.after_calls.setdefault(self.last_call, {})[condition] = subject

    def hold_for(self, module: nn.Module) -> bool:
        try:
            return all(eval(condition, {**self.objects, "self": module}) for condition in self.about_module)
        except (AttributeError, KeyError):  # what it speaks of has been removed
            return False


def _may_have_changed(chain: Chain) -> Untraceable:
    return Untraceable(f"depends on `{'.'.join(chain)}`, which an earlier call may have changed")


def _is_same_literal(value: Any, known: Any) -> bool:
    """`==` alone would take a parameter for the number that it holds."""
    if type(value) is not type(known):
        return False
    if isinstance(known, (list, tuple)):
        return len(value) == len(known) and all(map(_is_same_literal, value, known))
    return value == known


def _spell(chain: Chain) -> str:
    text = chain[0]
    for name in chain[1:]:
        text = f"{text}.{name}" if name.isidentifier() else f"getattr({text}, {name!r})"
    return text
