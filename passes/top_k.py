from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from fxguard.rules import Edit, Fault, Repair, Rule, Study, Written
from fxguard.rules.arguments import by_name
from fxguard.rules.writing import length


class TopK(Rule):
    """`topk` asks for more entries than the batch, or another axis, has.

    Mining the k hardest in-batch negatives raises on a short last batch, and picking the k best frames on a short clip.

    Not repaired: using fewer than k changes the shape and the scale of what follows, which is the author's choice.
    """

    code = "FXG304"
    name = "top-k"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        for failure in study.failures:
            call = failure.call
            if call is not None and call.name in ("topk", "kthvalue") and call.inputs[0].rank:
                k, dim = call.given("k"), call.given("dim", -1)
                if isinstance(k, int) and isinstance(dim, int) and k > call.inputs[0].shape[dim]:
                    yield Fault.at(
                        call,
                        failure.sizes,
                        f"{call.name}() asks for {int(k)} entries of an axis that has fewer",
                        suggestion=f"write k=min({int(k)}, x.size({dim}))",
                        edits=[Edit(call, functools.partial(_with_a_smaller_k, dim))],
                        bypass=_RepeatEntries(),
                        explains=[failure],
                    )


def _with_a_smaller_k(dim: int, written: Written) -> Written:
    k, entries = written.operand(1, "k"), length(written.operand(0, "input"), dim)
    return written.with_operand(1, "k", f"min({k}, {entries})")


class _RepeatEntries(Repair):
    """Gives what follows the k entries that it expects."""

    def __call__(self, module: Any, call: Any, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = by_name(("k", "dim"), args, kwargs)
        k, dim = given["k"], given.get("dim", -1)
        count = input.shape[dim]
        if not 0 < count < k:
            return call(input, *args, **kwargs)
        result = call(torch.cat([input] * k, dim), *args, **kwargs)
        return type(result)((result.values, result.indices % count))
