"""Which axes a recorded squeeze drops, which of them it must keep, and the repair that keeps them."""

from __future__ import annotations

from fxguard.rules import Call, Repair, Site, Study

from .repairs import KeepAxes, KeepAxesInTurn, asked_axes

NAMES = ("squeeze", "squeeze_")


def asked_by(call: Call) -> list[int]:
    rank = call.inputs[0].rank
    if len(call.inputs) > 1:  # the axis is given as a tensor, whose value is not recorded
        return list(range(rank))
    return asked_axes(rank, call.args[1:], {name: value for name, value in call.kwargs.items() if name != "input"})


def squeezes_index(call: Call) -> bool:
    source = call.inputs[0].source
    return source is not None and source.name in ("nonzero", "argwhere")


def follows_a_loss(study: Study, call: Call) -> bool:
    """Whether an earlier squeeze has left this one's input with fewer axes than it has in another run."""
    x = call.inputs[0]
    if all(twin.inputs[0].rank <= x.rank for twin in study.twins(call)):
        return False
    return any(maker.name in NAMES and loses_an_axis(study, maker) for maker in x.makers())


def kept_axes(study: Study, call: Call) -> tuple[int, ...]:
    """The axes whose length varies, with the batch, the data or any other axis."""
    x = call.inputs[0]
    varying = {dim for dim, varies in enumerate(study.varying(call, x)) if varies or (dim == 0 and x.selected)}
    if study.grid:  # one that is 1 at the example's lengths, as after a pooling, is what the squeeze is there for
        usual = [c for c in (call, *study.twins(call)) if c.run.lengths == study.example.lengths]
        shapes = [c.inputs[0].shape for c in usual if c.inputs[0].rank == x.rank]
        return tuple(dim for dim in sorted(varying) if not shapes or any(shape[dim] != 1 for shape in shapes))
    twin = study.across.example.by_key.get(call.key) if study.across else None
    if study.across and twin and twin.inputs[0].rank == x.rank:
        varying.update(kept_axes(study.across, twin))
    return tuple(sorted(varying))


def loses_an_axis(study: Study, call: Call) -> bool:
    x = call.inputs[0]
    if not call.outputs or call.outputs[0].rank == x.rank:
        return False
    return any(x.shape[dim] == 1 and dim in asked_by(call) for dim in kept_axes(study, call))


def repair_for(study: Study, call: Call) -> tuple[Site, Repair]:
    """For every tensor that this site squeezes, so that it holds for each axis that can be lost there."""
    same = [c for run in (call.run, study.example) for c in run.calls if c.site == call.site and c.name in NAMES]
    own = {each: kept_axes(study, each) for each in same}
    kept: dict[int, tuple[int, ...]] = {}
    for each, axes in own.items():
        if axes:
            kept[each.inputs[0].rank] = tuple(sorted({*axes, *kept.get(each.inputs[0].rank, ())}))
    muddled = {
        each.inputs[0].rank
        for each, axes in own.items()
        if any(each.inputs[0].shape[dim] == 1 and dim not in axes for dim in kept.get(each.inputs[0].rank, ()))
    }
    if not muddled or not call.site.steps:
        return call.site, KeepAxes(kept)
    around = call.site.caller
    inside = [c for c in study.example.calls if c.name in NAMES and _is_inside(c.site, around)]
    turns = {rank: [c for c in inside if c.inputs[0].rank == rank] for rank in kept}
    return around, KeepAxesInTurn({rank: tuple(kept_axes(study, c) for c in calls) for rank, calls in turns.items()})


def _is_inside(site: Site, around: Site) -> bool:
    if not around.steps:
        return site.module == around.module or not around.module or site.module.startswith(f"{around.module}.")
    return (site.module, site.method, site.steps[: len(around.steps)]) == (around.module, around.method, around.steps)
