"""Write the axes of a squeeze into its call."""

from __future__ import annotations

import functools

from fxguard.rules import Call, Edit, Study, Written
from fxguard.rules.writing import instances, one_for_all, spellings

from .axes import asked_by, follows_a_loss, kept_axes, squeezes_index


def with_named_axes(study: Study, call: Call, written: Written) -> Written:
    """One edit must suit every tensor that the line is given: it drops the axes that go now, and none that varies."""
    wishes, kept = [], []
    for mode, each in instances(study, call):
        if follows_a_loss(mode, each):  # once that squeeze is edited too, this one is given no such tensor
            continue
        x, varying = each.inputs[0], kept_axes(mode, each)
        kept.append((x.rank, varying))
        axes = tuple(sorted(d for d in asked_by(each) if x.shape[d] == 1 and d not in varying)) if x.rank else ()
        from_the_end = tuple(axis - x.rank for axis in axes)
        if from_the_end == (-1,) and not squeezes_index(each):
            wishes.append([from_the_end, axes])
        elif axes:
            wishes.append([axes, from_the_end])
    if not wishes:  # no axis goes now, but one may in a model that is built with other lengths
        spare = tuple(d for d in sorted(asked_by(call)) if d not in kept[0][1])
        if not spare and call.name == "squeeze_":
            raise LookupError("it only ever drops an axis that varies, so take it out")
        if not spare:
            return written.operand(0, "input").then("")
        wishes = [[(axis,) for axis in spellings(spare[0], kept[0][0])] if len(spare) == 1 else [spare]]

    @functools.cache
    def is_harmless(axes: tuple[int, ...]) -> bool:
        return all(-rank <= axis < rank and axis % rank not in varying for rank, varying in kept for axis in axes)

    harmless = [list(filter(is_harmless, each)) for each in wishes]
    if not all(harmless):
        raise Edit.conflict("one must keep an axis that another drops")
    return written.with_arguments("dim", _spell(one_for_all(harmless, lambda axes: f"{call.name}({_spell(axes)})")))


def _spell(axes: tuple[int, ...]) -> str:
    return str(axes[0] if len(axes) == 1 else axes)
