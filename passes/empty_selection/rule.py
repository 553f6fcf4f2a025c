from __future__ import annotations

from collections.abc import Iterator

from fxguard.rules import Call, Edit, Failure, Fault, Kind, Repair, Rule, Site, Study, Value, union
from fxguard.rules.arguments import requested_shape
from fxguard.rules.forcing import forced_runs

from . import edits
from .counts import unguarded_divisions
from .loss_terms import drops_out_of_a_loss, reaches_output
from .repairs import FAR, EmptyExtreme, EmptyLoss, EmptyMean, EmptyRatio, EmptyView, FarExtreme, NoRows, implied_length

_EXTREMES = frozenset({"max", "min", "amax", "amin", "argmax", "argmin", "aminmax"})
_DIVISIONS = frozenset({"/", "/=", "div", "div_", "divide", "true_divide"})
_SUGGESTION = "skip this when the selection has no rows"
_NO_ZERO = "; fxguard puts zero in its place only where that is shown to leave a term out of a loss"
_MOST_RUNS = 8  # to look through for other calls at a site


class EmptySelection(Rule):
    """A selection with no rows meets an op that needs some.

    A mask may select nothing: no proposals, an expert with no tokens, a softmax cluster with no targets. Then
    `view(n, -1)` and `max()` raise, and a mean is silently NaN. This depends on the data, so it counts at every size
    if some choice of the example's rows shows it. If it shows only when a mask is forced, it is a warning, and is
    still repaired. A division by the count of a mask that is multiplied with, and that no row of the example leaves
    empty, is a warning with no repair. Code that guards against it is not reported.

    The repairs: a view gets the shape that it has with rows; a kernel with no rows in gives no rows out, and zero
    gradients. An empty `max` has no right value, and is repaired only where that value reaches no output.
    `fxguard fix` turns a view that keeps the rows into `flatten` or `unflatten`.

    An empty mean, or a sum over a count of zero, becomes zero only where that leaves a term out of a loss: it comes
    from the weights, is only scaled and added to other terms, and ends in a single number that the model returns.
    Zero is not neutral under a log, in a running statistic, in a feature, in an accuracy or in
    `1 - intersection / union`, so those are only reported.
    """

    code = "FXG202"
    name = "empty-selection"

    def find(self, study: Study) -> Iterator[Fault]:
        by_site: dict[Site, list[Failure]] = {}
        for failure in (*study.failures, *(run.failure for run in forced_runs(study, hits=0) if run.failure)):
            by_site.setdefault(failure.site, []).append(failure)
        for failures in by_site.values():
            first = next(filter(_is_about_no_rows, failures), None)
            if first is not None:
                natural = [failure for failure in failures if not failure.run.case.force]
                repair = _repair(study, first)
                yield Fault.at(
                    first,
                    union(failure.sizes for failure in natural) or study.sizes,
                    f"An empty selection reaches {_callee(first).replace('/=', '/').replace('/', 'a division')}",
                    repair=repair,
                    suggestion=_SUGGESTION + (_NO_ZERO if _is_a_mean(first) else ""),
                    edits=edits.for_no_rows(study, first, repair, _callee(first) in _DIVISIONS),
                    explains=natural or failures,
                    warning=not natural,
                )
        for call in unguarded_divisions(study):
            if call.site not in by_site:
                suggestion = "clamp the count to at least 1, or skip this when it is zero"
                message = "A mask that holds nowhere would reach a division"
                clamped = [Edit(call, edits.with_clamped_count)]
                yield Fault.at(call, study.sizes, message, suggestion=suggestion, edits=clamped, warning=True, run=None)


def _callee(failure: Failure) -> str:
    written = failure.site.steps[-1].call if failure.site.steps else None
    if written and written.name in _DIVISIONS:
        return written.name
    return failure.call.name if failure.call else "this line"


def _is_about_no_rows(failure: Failure) -> bool:
    by_data = bool(failure.run.case.rows or failure.run.case.samples or failure.run.case.force)
    emptied = any(c.selects and any(v.is_empty for v in c.outputs) for c in failure.ancestors())
    if any(value.is_empty for value in failure.operands) and failure.call:
        return by_data or emptied
    if _callee(failure) in _DIVISIONS:
        total = failure.call.argument(0, "input") if failure.call else None
        is_sum = not isinstance(total, Value) or (total.shape in ((), (1,)) and total.source is not None)
        by_zero = failure.kind is Kind.NON_FINITE or failure.error_type is ZeroDivisionError
        return is_sum and (emptied or by_data) and by_zero
    return by_data and failure.kind is Kind.NON_FINITE and _callee(failure) in ("cross_entropy", "nll_loss")


def _is_a_mean(failure: Failure) -> bool:
    return _callee(failure) in (*_DIVISIONS, "mean", "nanmean") or _is_a_loss(failure)


def _is_a_loss(failure: Failure) -> bool:
    return _callee(failure).endswith(("_loss", "entropy", "_with_logits", "kl_div")) and failure.kind is Kind.NON_FINITE


def _repair(study: Study, failure: Failure) -> Repair | None:
    call, name = failure.call, _callee(failure)
    repair: Repair
    if name in _DIVISIONS:
        repair = EmptyRatio()
    elif call is None:
        return None
    elif name in ("view", "reshape"):
        return _view(study, call)
    elif name in ("mean", "nanmean"):
        repair = EmptyMean()
    elif _is_a_loss(failure):
        repair = EmptyLoss()
    elif name in _EXTREMES and len(call.inputs) == 1:
        return EmptyExtreme() if _has_no_effect(study, failure) else None
    elif _keeps_rows(study, call):
        repair = NoRows()
    else:
        return None
    if _is_a_mean(failure) and not _is_a_loss_term(study, failure):
        return None
    if not study.can_repair(failure.site):
        return repair
    after = study.trial(failure.run.case, [(failure.site, repair)]).failure
    return None if after and after.site == failure.site else repair


def _is_a_loss_term(study: Study, failure: Failure) -> bool:
    """The repair acts on every call at the site, so each must be a term, in each mode that uses its result."""
    shown = False
    for run in {failure.run, *(run for mode in study.modes for run in mode.runs[:_MOST_RUNS])}:
        calls = [call for call in run.calls if call.site == failure.site and call.outputs and not run.raised]
        if calls and (run.trace.training == study.training or any(map(reaches_output, calls))):
            if not all(map(drops_out_of_a_loss, calls)):
                return False
            shown = True
    return shown


def _with_rows(study: Study, call: Call) -> list[Call]:
    """The calls at the same site that had rows."""
    same = (c for run in study.runs[:_MOST_RUNS] for c in run.calls if c.site == call.site and c.name == call.name)
    return [c for c in same if c.outputs and not any(value.is_empty for value in c.inputs)]


def _view(study: Study, call: Call) -> Repair | None:
    wanted = requested_shape(call.args[1:], call.kwargs)
    if -1 not in wanted or 0 not in wanted:
        return None
    results = [c.outputs[0] for c in _with_rows(study, call) if c.outputs[0].rank == len(wanted)]
    lengths = frozenset(int(result.shape[wanted.index(-1)]) for result in results)
    if implied_length(call.inputs[0].shape, wanted) in lengths or (not lengths and call.inputs[0].rank > 1):
        return EmptyView(seen=lengths)
    return EmptyView(min(lengths), lengths) if len(lengths) == 1 else None


def _keeps_rows(study: Study, call: Call) -> bool:
    empty = [i for i, value in enumerate(call.inputs) if value.shape[:1] == (0,)]
    others = [c for c in _with_rows(study, call) if len(c.inputs) == len(call.inputs)] if empty else []
    return bool(others) and all(v.shape[:1] == c.inputs[empty[0]].shape[:1] for c in others for v in c.outputs)


def _has_no_effect(study: Study, failure: Failure) -> bool:
    """Whether the model's output is the same for very different values and positions of the empty reduction."""
    if not study.can_repair(failure.site) or failure.call is None:
        return False
    stand_ins = [EmptyExtreme(), FarExtreme(FAR)]
    if failure.call.inputs[0].dtype.is_floating_point:  # a whole number may be a length, which cannot be negative
        stand_ins.append(FarExtreme(-FAR))
    first, *others = (study.trial(failure.run.case, [(failure.site, repair)]) for repair in stand_ins)
    if first.raised:  # another fault follows; parity will compare two values once that is repaired
        return all(run.raised for run in others) and first.failure is not None and first.failure.site != failure.site
    return all(not run.raised and first.same_output(run) for run in others)
