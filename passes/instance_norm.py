from __future__ import annotations

import math
from collections.abc import Iterator

from fxguard.rules import Fault, Rule, Study
from fxguard.rules.lengths import raising_at_some_lengths


class InstanceNorm(Rule):
    """InstanceNorm sees one value per channel.

    It takes its statistics within each sample, so it raises at any batch size once strides have brought an image down
    to one pixel, or a clip to one frame.

    Not repaired: one value is its own mean, so the layer would give its bias whatever the input, and hide the loss.
    """

    code = "FXG315"
    name = "instance-norm"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure, call, axis, working in raising_at_some_lengths(study):
            if call.name == "instance_norm" and math.prod(call.inputs[0].shape[2:]) == 1:
                suggestion = f"use a {axis} of at least {working.first}, or take out a stride or this normalisation"
                message = "InstanceNorm sees one value per channel"
                yield Fault.at(call, failure.sizes, message, suggestion=suggestion, explains=[failure])
