"""What a deformable kernel says about its own step."""

from __future__ import annotations

import inspect

from fxguard.rules import Call


def picks_divisor(call: Call) -> bool:
    """Whether the kernel lowers its step to a divisor of the rows, as detectron2's does, and so takes any number."""
    return hasattr(call.function, "_cal_im2col_step")


def declared_step(call: Call) -> int | None:
    """The call's `im2col_step`, which is what every deformable library names it."""
    try:
        names = list(inspect.signature(call.function.forward).parameters.values())
    except (AttributeError, TypeError, ValueError):
        return None
    has_context = bool(names) and names[0].name in ("ctx", "context", "self")
    for position, parameter in enumerate(names[has_context:]):
        if parameter.name == "im2col_step":
            step = call.argument(position, parameter.name, parameter.default)
            return step if type(step) is int and step > 0 else None
    return None
