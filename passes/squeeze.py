from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxguard.rules import Call, Edit, Fault, Location, PatchError, Repair, Rule, Run, Site, Study, Written, runtime

from .shared.forcing import forced_runs
from .shared.writing import instances, one_for_all, spellings


class KeepAxes(Repair):
    summary = "squeezes the axes that it squeezes at other sizes"
    compared_with = "an explicit reshape"
    uses_module = False

    def __init__(self, kept: dict[int, tuple[int, ...]]) -> None:
        self.kept = kept  # by the input's rank, since one line may squeeze several tensors

    def __call__(self, module: Any, call: Any, /, input: Tensor, *dims: Any, **kwargs: Any) -> Any:
        if input.dim() not in self.kept:
            return call(input, *dims, **kwargs)
        axes = [d for d in _asked(input.dim(), dims, kwargs) if d not in self.kept[input.dim()]]
        if not runtime.tracing():
            return call(input, tuple(axes))
        for axis in sorted(axes, reverse=True):  # the TorchScript exporter to ONNX knows no squeeze of several axes
            input = call(input, axis) if input.shape[axis] == 1 else input
        return input

    def reference(self, module: Any, call: Any, /, input: Tensor, *dims: Any, **kwargs: Any) -> Any:
        # Let the original call choose the axes, on an empty tensor whose kept axes it cannot take for length one.
        kept = self.kept.get(input.dim(), ())
        marked = input.new_empty(
            [0 if d in kept and n == 1 else n if n == 1 else n + 2 for d, n in enumerate(input.shape)], device="meta"
        )
        shape = [1 if n == 0 else n if n == 1 else n - 2 for n in call(marked, *dims, **kwargs).shape]
        if call is Tensor.squeeze_:
            return input.as_strided_(shape, input.view(shape).stride())
        return input.reshape(shape)


class KeepAxesInTurn(Repair):
    """Goes around the function that holds a squeeze which is given several tensors that can have the same shape.

    At length one, `(batch, length)` looks like `(batch, 1)`. Only the order of the calls tells them apart.
    """

    summary = KeepAxes.summary
    compared_with = KeepAxes.compared_with
    uses_module = False

    def __init__(self, kept: dict[int, tuple[tuple[int, ...], ...]]) -> None:
        self.kept = kept  # by the input's rank, and then for each squeeze of that rank

    def __call__(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(KeepAxes.__call__, call, args, kwargs)

    def reference(self, module: Any, call: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(KeepAxes.reference, call, args, kwargs)

    def _run(self, squeeze: Any, call: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        turns = _Turns(self.kept, squeeze)
        with turns:
            result = call(*args, **kwargs)
        if turns.has_acted and any(count != len(self.kept[rank]) for rank, count in turns.counts.items()):
            raise RuntimeError("this call squeezes other tensors than the one that was repaired: name the axes there")
        return result


class _Turns(TorchFunctionMode):
    def __init__(self, kept: dict[int, tuple[tuple[int, ...], ...]], squeeze: Any) -> None:
        super().__init__()
        self.kept, self.squeeze = kept, squeeze
        self.counts = dict.fromkeys(kept, 0)
        self.has_acted = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _SQUEEZES and args and (rank := args[0].dim()) in self.kept:
            turn, self.counts[rank] = self.counts[rank], self.counts[rank] + 1
            kept = self.kept[rank][turn] if turn < len(self.kept[rank]) else ()
            if any(args[0].shape[dim] == 1 for dim in kept):
                self.has_acted = True
                return self.squeeze(KeepAxes({rank: kept}), None, func, *args, **kwargs)
        return func(*args, **kwargs)


_SQUEEZES = (Tensor.squeeze, Tensor.squeeze_, torch.squeeze)
_NAMES = ("squeeze", "squeeze_")
_Line = dict[Site, tuple[Call, Repair]]  # the squeezes on one line of code, by where their repairs go


def _asked(rank: int, dims: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    asked: Any = (*dims, *kwargs.values())
    asked = asked[0] if len(asked) == 1 and isinstance(asked[0], (tuple, list)) else asked
    return [d % rank for d in asked] if asked else list(range(rank))


class Squeeze(Rule):
    """A squeeze drops the batch axis when the batch is one, or another axis when its length is.

    `x.squeeze()` removes every axis of length one. At batch 1, or on a replica that gets one row, that includes the
    batch axis: a later line raises, or the model silently returns another shape or other values. A squeeze that makes
    no difference to the result is not reported. Several in a row, which each would drop the axis, are all reported.

    The repair squeezes the axes that the call squeezes at other sizes. Where one squeeze is given both `(batch,
    length)` and `(batch, 1)`, the repair goes around its function, and tells them apart by their order. `fxguard
    fix` writes those axes into the call.
    """

    code = "FXG201"
    name = "squeeze"
    any_axis = True

    def find(self, study: Study) -> Iterator[Fault]:
        message, suggestion = (
            "squeeze() also drops the axis of the rows",
            "name the axes, as in squeeze(-1) or flatten(1)",
        )
        for fault in harmful_squeezes(study, lambda call: not squeezes_index(call), message, suggestion):
            if (axis := study.other_axis(fault.sizes)) and not _drops_the_rows(fault):
                fault.message = f"squeeze() also drops the {axis} axis"
            yield fault


def _drops_the_rows(fault: Fault) -> bool:
    """Going by the first axis, which holds the rows of most tensors."""
    calls = [call for call in fault.run.calls if call.location == fault.location] if fault.run else []
    squeezes = [call for call in calls if call.name in _NAMES and call.inputs[0].rank]
    return any(call.run.size == call.inputs[0].shape[0] == 1 and 0 in _asked_by(call) for call in squeezes)


def _asked_by(call: Call) -> list[int]:
    rank = call.inputs[0].rank
    if len(call.inputs) > 1:  # the axis is given as a tensor, whose value is not recorded
        return list(range(rank))
    return _asked(rank, call.args[1:], {name: value for name, value in call.kwargs.items() if name != "input"})


def squeezes_index(call: Call) -> bool:
    source = call.inputs[0].source
    return source is not None and source.name in ("nonzero", "argwhere")


def harmful_squeezes(study: Study, wanted: Callable[[Call], bool], message: str, suggestion: str) -> Iterator[Fault]:
    if not any(map(wanted, study.calls(*_NAMES))):
        return
    verdicts: dict[Any, bool] = {}
    writers: dict[Any, Callable[[Written], Written]] = {}

    def edit_of(call: Call) -> Edit:
        """An edit looks at every instance of its line, so those share the work."""
        key = call.location, call.location.span, call.name, tuple(_asked_by(call))
        write = writers.setdefault(key, functools.cache(functools.partial(_with_named_axes, study, call)))
        return Edit(call, write, is_fix=True)

    for run in (*study.runs, *(() if study.grid else forced_runs(study, hits=1))):
        lines: dict[Location, _Line] = {}
        latest: Run | None = run
        while latest is not None and _add_squeezes(study, latest, wanted, lines):
            latest = _behind_squeezes(study, run, latest, lines)

        def harms(sites: _Line) -> bool:
            ones = [tuple(length == 1 for length in call.inputs[0].shape) for call, _ in sites.values()]
            key = (*sites, *ones, run.failure and (run.failure.kind, run.failure.location))
            if key not in verdicts:
                verdicts[key] = _repair_changes(study, run, [(site, repair) for site, (_, repair) in sites.items()])
            return verdicts[key]

        harmful = _plainly_harmful(study, run, lines) or [sites for sites in lines.values() if harms(sites)]
        together = {site: entry for sites in lines.values() for site, entry in sites.items()}
        if not harmful and len(lines) > 1 and harms(together):
            harmful = [together]
        for site, (call, repair) in (entry for sites in harmful for entry in sites.items()):
            forced = run.case.force is not None
            yield Fault.at(
                call,
                study.sizes if forced else study.reach(run),
                message,
                site=site,
                run=run,
                repair=repair,
                suggestion=suggestion,
                edits=[edit_of(call)],
                explains=[run.failure] if run.failure else [],
                warning=forced,
            )


def _add_squeezes(study: Study, run: Run, wanted: Callable[[Call], bool], lines: dict[Location, _Line]) -> bool:
    """Add the run's squeezes that lose an axis to `lines`, each with its repair. Returns whether any was new."""
    count = sum(map(len, lines.values()))
    for call in run.calls:
        if call.name in _NAMES and wanted(call) and _loses_an_axis(study, call):
            site, repair = _repair(study, call)
            lines.setdefault(call.location, {}).setdefault(site, (call, repair))
    return sum(map(len, lines.values())) > count


def _behind_squeezes(study: Study, run: Run, latest: Run, lines: dict[Location, _Line]) -> Run | None:
    """The run with these squeezes repaired, if its `latest` form has a later squeeze whose input had lost the axis.

    That one would drop the axis in its turn, so a repair of the first alone changes nothing.
    """
    plan = [(site, repair) for sites in lines.values() for site, (_, repair) in sites.items()]
    is_hiding = any(call.name in _NAMES and _follows_a_loss(study, call) for call in latest.calls)
    if not is_hiding or not all(study.can_repair(site) for site, _ in plan):
        return None
    witness = study.witness(run)
    return study.trial(witness.case, plan) if witness else None


def _follows_a_loss(study: Study, call: Call) -> bool:
    """Whether an earlier squeeze has left this one's input with fewer axes than it has in another run."""
    x = call.inputs[0]
    if all(twin.inputs[0].rank <= x.rank for twin in study.twins(call)):
        return False
    return any(maker.name in _NAMES and _loses_an_axis(study, maker) for maker in x.makers())


def _plainly_harmful(study: Study, run: Run, lines: dict[Location, _Line]) -> list[_Line]:
    """The lines that each alone change the shape of an output. One trial shows them all, however many they are."""
    plan = [(site, repair) for sites in lines.values() for site, (_, repair) in sites.items()]
    if len(lines) < 2 or not run.failure or run.raised or (witness := study.witness(run)) is None:
        return []
    try:
        trial = study.trial(witness.case, plan)
    except PatchError:
        return []
    repaired, found = dict(trial.outputs()), {}
    for path, value in witness.outputs():
        if value.source and path in repaired and repaired[path].rank != value.rank:
            causes = {call.location for call in value.makers() if call.name in _NAMES and call.location in lines}
            if len(causes) == 1:
                found.update({location: lines[location] for location in causes})
    return list(found.values())


def _kept(study: Study, call: Call) -> tuple[int, ...]:
    """The axes whose length varies, with the batch, the data or any other axis."""
    x = call.inputs[0]
    varying = {dim for dim, varies in enumerate(study.varying(call, x)) if varies or (dim == 0 and x.selected)}
    if study.grid:  # one that is 1 at the example's lengths, as after a pooling, is what the squeeze is there for
        usual = [c for c in (call, *study.twins(call)) if c.run.lengths == study.example.lengths]
        shapes = [c.inputs[0].shape for c in usual if c.inputs[0].rank == x.rank]
        return tuple(dim for dim in sorted(varying) if not shapes or any(shape[dim] != 1 for shape in shapes))
    twin = study.across.example.by_key.get(call.key) if study.across else None
    if study.across and twin and twin.inputs[0].rank == x.rank:
        varying.update(_kept(study.across, twin))
    return tuple(sorted(varying))


def _with_named_axes(study: Study, call: Call, written: Written) -> Written:
    """One edit must suit every tensor that the line is given: it drops the axes that go now, and none that varies."""
    wishes, kept = [], []
    for mode, each in instances(study, call):
        if _follows_a_loss(mode, each):  # once that squeeze is edited too, this one is given no such tensor
            continue
        x, varying = each.inputs[0], _kept(mode, each)
        kept.append((x.rank, varying))
        axes = tuple(sorted(d for d in _asked_by(each) if x.shape[d] == 1 and d not in varying)) if x.rank else ()
        from_the_end = tuple(axis - x.rank for axis in axes)
        if from_the_end == (-1,) and not squeezes_index(each):
            wishes.append([from_the_end, axes])
        elif axes:
            wishes.append([axes, from_the_end])
    if not wishes:  # no axis goes now, but one may in a model that is built with other lengths
        spare = tuple(d for d in sorted(_asked_by(call)) if d not in kept[0][1])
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


def _loses_an_axis(study: Study, call: Call) -> bool:
    x = call.inputs[0]
    if not call.outputs or call.outputs[0].rank == x.rank:
        return False
    return any(x.shape[dim] == 1 and dim in _asked_by(call) for dim in _kept(study, call))


def _repair(study: Study, call: Call) -> tuple[Site, Repair]:
    """For every tensor that this site squeezes, so that it holds for each axis that can be lost there."""
    same = [c for run in (call.run, study.example) for c in run.calls if c.site == call.site and c.name in _NAMES]
    own = {each: _kept(study, each) for each in same}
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
    inside = [c for c in study.example.calls if c.name in _NAMES and _is_inside(c.site, around)]
    turns = {rank: [c for c in inside if c.inputs[0].rank == rank] for rank in kept}
    return around, KeepAxesInTurn({rank: tuple(_kept(study, c) for c in calls) for rank, calls in turns.items()})


def _is_inside(site: Site, around: Site) -> bool:
    if not around.steps:
        return site.module == around.module or not around.module or site.module.startswith(f"{around.module}.")
    return (site.module, site.method, site.steps[: len(around.steps)]) == (around.module, around.method, around.steps)


def _repair_changes(study: Study, run: Run, plan: list[tuple[Site, Repair]]) -> bool:
    if not all(study.can_repair(site) for site, _ in plan):  # so there is no trying it without the squeeze
        if not run.failure:
            study.undecided.append((study.reach(run), "a squeeze drops the rows' axis where no repair can be tried"))
        return run.failure is not None
    witness = study.witness(run)
    if witness is None:
        return run.failure is not None
    trial = study.trial(witness.case, plan)
    before, after = witness.failure, trial.failure
    if before is None:
        # A model written for one sample squeezes its batch on purpose, and works at no other size.
        others = [
            other for other in study.runs if other.size != run.size or (run.size > 1 and other.point != run.point)
        ]
        others_work = any(not other.failure for other in others) or bool(run.case.force)
        return after is None and others_work and not trial.same_output(witness)
    if after is None:
        return True
    moved = (after.site, after.kind, after.message) != (before.site, before.kind, before.message)
    return moved and (not trial.raised or (witness.raised and len(trial.calls) >= len(witness.calls)))
