"""What a repair is, and where in a model it goes. Saved models name these classes by their import paths."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

Function = Callable[..., Any]
#: The path of all that a step runs outside the model. Repairs can be tried there, but never delivered.
OUTSIDE = "<step>"


class Repair:
    """A wrapper around one call in a model's code.

    It runs in place of `call(*args, **kwargs)`, inside `module`. It must test the real shapes each time, and pass
    the call through unchanged where the original works. A saved model pickles it, so keep its import path and
    attributes stable.
    """

    #: Completes the sentence "repaired: ...".
    summary = "rewritten"
    #: What `reference` computes, for the parity table.
    compared_with = "reference"
    #: False if results may differ from the original's even where the original works. Say how in `summary`.
    exact = True
    #: False if it never looks at `module`. Its node in a graph then takes the call's own arguments and no more.
    uses_module = True
    #: True if it always makes the call as given, and changes only the result. Around a whole forward, such a repair
    #: is the last node of the graph. Any other there keeps the forward Python.
    only_changes_result = False

    def __call__(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def reference(self, module: nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The right result, by a route that shares no code with `__call__`. It may be slow."""
        raise NotImplementedError(f"{type(self).__name__} has no reference to be checked against")

    def rehearsal(self) -> Repair | None:
        """A variant that acts on the example itself, for a repair whose own occasion may be out of parity's reach."""
        return None

    def during_parity(self) -> contextlib.AbstractContextManager[Any]:
        """A context for both sides of a comparison with the reference, such as one that turns dropout off."""
        return contextlib.nullcontext()

    def suits(self, callee: Function) -> bool:
        """Whether this is right for any call of a torch function or a layer. It then outlasts a swap of its layer."""
        return False

    def for_layer(self, layer: nn.Module) -> Repair | None:
        """The repair for a layer that takes the place of this one's. It goes around the calls there that it `suits`."""
        return None if type(self).suits is Repair.suits else self

    def progress(self) -> Any:
        """What it has counted so far, as plain numbers. A state dict carries that beside its keys."""
        return None

    def resume(self, progress: Any) -> None:
        """Go on from a state dict that is being loaded. `progress` is None if the dict carries none."""


@dataclass(frozen=True, order=True)
class CallName:
    """The `index`-th of `total` calls to `name` in a function, counting those in its lambdas and comprehensions.

    Unlike an offset, this means the same in every Python version and survives edits elsewhere in the file.
    """

    name: str
    index: int
    total: int
    attribute: bool = False  # written `receiver.name(...)`
    operands: str = field(default="", compare=False)  # a digest of the code that makes them; see emit/calls.py


@dataclass(frozen=True)
class CallStep:
    """One call made by one function. `call` is None for anything else, such as an index or a `raise`."""

    home: str  # the Python module that defines the function
    function: str
    call: CallName | None
    line: int = 0  # set only where there is no call to name


Step = CallStep  # its name in saved models


@dataclass(frozen=True)
class Site:
    """A place in a model: a method of one module, and the calls that lead from there through helper functions.

    With no steps, it is the method as a whole.
    """

    module: str
    method: str | None = "forward"
    steps: tuple[CallStep, ...] = ()

    @property
    def repairable(self) -> bool:
        return self.method is not None and all(step.call is not None for step in self.steps)

    @property
    def is_outside(self) -> bool:
        """Whether it is in the step's own code, and not in the model."""
        return self.module.partition(".")[0] == OUTSIDE

    @property
    def caller(self) -> Site:
        """The call of the function that holds this site."""
        return Site(self.module, self.method, self.steps[:-1])


#: Each repair, with the site that it goes to.
Plan = Sequence[tuple[Site, Repair]]


def united(plans: Iterable[Plan]) -> dict[tuple[Site, type[Repair]], tuple[Site, Repair]]:
    """Return each repair of any plan once, by its site and class."""
    by_key: dict[tuple[Site, type[Repair]], tuple[Site, Repair]] = {}
    for plan in plans:
        for site, repair in plan:
            by_key.setdefault((site, type(repair)), (site, repair))
    return by_key
