from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Call, Fault, Rule, Study, ops
from fxguard.rules.lengths import raising_at_some_lengths

_WINDOWS = ops.CONVOLUTIONS | ops.POOLINGS | {"unfold", "stft", "pad"}


class ShortInput(Rule):
    """A kernel is longer than its input.

    Each stride shortens what the next layer gets, so a short clip or a small image runs out on the way down. Pooling
    windows, `unfold`, `stft` and reflected padding have such a least length too.

    Not repaired: whether to pad such a sample or to leave it out is the author's choice.
    """

    code = "FXG314"
    name = "short-input"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure, call, axis, working in raising_at_some_lengths(study):
            if call.name in _WINDOWS and _is_shorter(call, study.example.by_key[call.key]):
                suggestion = f"pad the {axis} to at least {working.first}, or leave shorter samples out"
                message = f"{call.name}() gets an input that is shorter than its window"
                yield Fault.at(call, failure.sizes, message, suggestion=suggestion, explains=[failure])


def _is_shorter(call: Call, usual: Call) -> bool:
    """Than the example's, with as many channels."""
    now, then = call.inputs[0].shape, usual.inputs[0].shape
    if len(now) != len(then) or (
        call.name in ops.CONVOLUTIONS and len(now) == call.inputs[1].rank and now[1] != then[1]
    ):
        return False
    return any(new < old for new, old in zip(now[-3:], then[-3:], strict=True))
