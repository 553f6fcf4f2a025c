from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Call, Fault, Rule, Study, ops
from fxguard.rules.lengths import common_step, raising_at_some_lengths

_CUTS = ops.RESHAPES | {"unflatten", "pixel_unshuffle"}


class FixedLength(Rule):
    """A length is written into the model, or an axis is cut into windows that do not divide it.

    A `Linear` after `flatten` takes one image size, and a `view` into windows of 7 takes multiples of 7.

    Not repaired: pooling, padding and cropping give different results.
    """

    code = "FXG317"
    name = "fixed-length"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure, call, axis, working in raising_at_some_lengths(study):
            if call.name in _CUTS:
                message = f"The {axis} does not fit the shape that {call.name}() asks for"
            elif _has_other_features(call):
                message = f"linear() takes {call.inputs[1].shape[-1]} features, and their number follows the {axis}"
            else:
                continue
            suggestion = f"pool to a fixed size first, as nn.AdaptiveAvgPool2d does, or keep the {axis} at {working}"
            step = common_step(working)
            if any(length % step for length in failure.run.lengths.values()):
                suggestion = f"pad the {axis} to a multiple of {step}"
            yield Fault.at(call, failure.sizes, message, suggestion=suggestion, explains=[failure])


def _has_other_features(call: Call) -> bool:
    return call.name == "linear" and call.inputs[0].shape[-1:] != call.inputs[1].shape[-1:]
