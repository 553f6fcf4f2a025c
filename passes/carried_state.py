from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Edit, Failure, Fault, Kind, Role, Rule, Study, Written

_MOST_NAMES = 3
_OVERFULL = "A write does not fit the store that earlier steps have filled"
_WRAP = "wrap round its end by writing to {}, or resize it"


class CarriedState(Rule):
    """What one step leaves behind fails a later step.

    A queue's cursor runs off its end unless the batch size divides its length, and a short last batch shifts it for
    the next epoch. A recurrent state, or a cache that the first batch sized, meets a batch of another size, and raises
    or broadcasts. A kept tensor that is not detached leads backward into the last step's graph. Code behind a count of
    steps, such as a warm-up, fails only once it is reached. The finding's `sequence` holds batch sizes that show the
    fault on a fresh model.

    A table with an entry for each step of some whole epochs, such as a schedule of rates, is a warning that says how
    long the run may be, unless the job's length is known.

    If your loop resets this state between steps, pass a `step` that does so too.

    Not repaired: whether to wrap round, cut or start afresh changes what the model learns, and is the author's choice.
    """

    code = "FXG311"
    name = "carried-state"

    def find(self, study: Study) -> Iterator[Fault]:
        for failure in study.later_failures:
            names = failure.run.trace.changed_state
            listed = ", ".join([*names[:_MOST_NAMES], "…"] if len(names) > _MOST_NAMES else names)
            message, suggestion = _account(failure, study)
            detail = f"steps change {listed or 'their own number'}"
            call = failure.call
            edits = [Edit(call, _round_the_end, _WRAP)] if call and message == _OVERFULL else []
            if failure.sizes:
                yield Fault.at(
                    failure,
                    failure.sizes,
                    message,
                    detail=detail,
                    suggestion=suggestion,
                    edits=edits,
                    explains=[failure],
                )
            else:  # the job may have ended by then
                message = f"A table that is looked up by the step ends after {len(failure.run.case.before):,} steps"
                suggestion = "see that the run is no longer than that"
                yield Fault.at(failure, study.sizes, message, detail=detail, suggestion=suggestion, warning=True)


def _round_the_end(written: Written) -> Written:
    """`store[start:stop]` with an index that wraps."""
    start, _, stop = (part.strip() for part in written.operand(1).text.partition(":"))
    if not (start and stop) or ":" in stop:
        raise LookupError("it is no plain slice")
    return written.with_operand(1, "", f"torch.arange({start}, {stop}) % len({written.operand(0)})")


def _account(failure: Failure, study: Study) -> tuple[str, str]:
    state = " and ".join(failure.run.trace.changed_state[:_MOST_NAMES]) or "it"
    if failure.in_backward and failure.kind is Kind.RAISES:
        return "Backward reaches into an earlier step", f"detach what is kept for the next step in {state}"
    case = failure.run.case
    is_new_code = all(call.location != failure.location for call in study.example.calls)
    is_kept = any(value.role in (Role.ATTRIBUTE, Role.BUFFER) for value in failure.operands)
    if not failure.run.trace.changed_state or ((is_new_code or failure.kind is Kind.NON_FINITE) and not is_kept):
        return "Code that waits for a later step fails", "make that line take this size"
    if failure.call is not None and failure.call.name in ("__setitem__", "copy_", "index_copy_", "narrow"):
        suggestion = "wrap round its end, as in store[(cursor + torch.arange(len(x))) % len(store)] = x, or resize it"
        return _OVERFULL, suggestion
    if case.size != case.before[-1]:
        suggestion = f"start {state} afresh when the batch size changes"
        return "State that was kept from a batch of another size does not fit", suggestion
    return "State that earlier steps have left fails a later one", f"bound {state}, or reset it in the step"
