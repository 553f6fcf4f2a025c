from __future__ import annotations

import functools
from collections.abc import Iterator

from fxguard.rules import Call, Edit, Fault, Rule, Study, Value, Written, ops
from fxguard.rules.lengths import common_step, is_stored, raising_at_some_lengths
from fxguard.rules.writing import functional, position

_JOINS = frozenset({"cat", "concat", "concatenate", "stack", *ops.ELEMENTWISE})


class SkipMismatch(Rule):
    """Two paths that are joined have other lengths, as a U-Net's skip and its upsampled twin do.

    Halving rounds down and doubling does not undo that, so the two match only where the input is a multiple of the
    total stride.

    Not repaired: padding the input, cropping the skip and resizing to it give different results.
    """

    code = "FXG312"
    name = "skip-mismatch"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure, call, axis, working in raising_at_some_lengths(study):
            pair = _unequal_pair(study, call) if call.name in _JOINS else None
            if pair is not None:
                step = common_step(working)
                padding = f"pad the {axis} to a multiple of {step} and crop the result, or " if step > 1 else ""
                yield Fault.at(
                    call,
                    failure.sizes,
                    f"{call.name.strip('_')}() joins paths whose lengths do not match",
                    detail=" against ".join(value.spell(call.run.size) for value in pair),
                    suggestion=f"{padding}resize one to the other, as in F.interpolate(x, size=skip.shape[2:])",
                    edits=[Edit(call, functools.partial(_resized, call, pair), f"{padding}write {{}}")],
                    explains=[failure],
                )


def _resized(call: Call, pair: tuple[Value, Value], written: Written) -> Written:
    """The shorter path, which has been through the strides, is brought to the other's lengths."""
    short, long = sorted(pair, key=lambda value: value.shape[2:])
    if short.shape[2:] == long.shape[2:]:
        raise LookupError("they differ on an axis that interpolate() leaves alone")

    def resize(tensor: Written, like: Written) -> str:
        return f"{functional(written)}.interpolate({tensor}, size={like.then('.shape[2:]')})"

    if call.name in ops.ELEMENTWISE:
        at = position(call, short)
        return written.with_operand(at, "", resize(written.operand(at), written.operand(position(call, long))))
    joined = written.operand(0, "tensors")
    like = joined.item(call.inputs.index(long))
    return written.with_operand(0, "tensors", joined.with_item([call.inputs.index(short)], lambda x: resize(x, like)))


def _unequal_pair(study: Study, call: Call) -> tuple[Value, Value] | None:
    """Two operands that are made from the input, and differ on an axis where they are equal in the example."""
    usual = study.example.by_key[call.key].inputs
    operands = [(now, then) for now, then in zip(call.inputs, usual, strict=False) if not is_stored(now)]
    for (a, usual_a), (b, usual_b) in ((operands[0], other) for other in operands[1:]):
        if a.rank == b.rank == usual_a.rank == usual_b.rank:
            lengths = zip(a.shape, b.shape, usual_a.shape, usual_b.shape, strict=True)
            if any(m != n and usual_m == usual_n for m, n, usual_m, usual_n in lengths):
                return a, b
    return None
