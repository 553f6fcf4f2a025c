from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Fault, Rule, Study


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
                k, dim = call.argument(1, "k"), call.argument(2, "dim", -1)
                if isinstance(k, int) and isinstance(dim, int) and k > call.inputs[0].shape[dim]:
                    message = f"{call.name}() asks for {int(k)} entries of an axis that has fewer"
                    suggestion = f"write k=min({int(k)}, x.size({dim}))"
                    yield Fault.at(call, failure.sizes, message, suggestion=suggestion, explains=[failure])
