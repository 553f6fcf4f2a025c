from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fxguard.rules import Call, Fault, Location, PatchError, Repair, Rule, Run, Site, Study

from .shared.forcing import forced_runs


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
        if not torch.jit.is_tracing():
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


_Line = dict[Site, tuple[Call, KeepAxes]]  # the squeezes on one line of code


def _asked(rank: int, dims: tuple[Any, ...], kwargs: dict[str, Any]) -> list[int]:
    asked: Any = (*dims, *kwargs.values())
    asked = asked[0] if len(asked) == 1 and isinstance(asked[0], (tuple, list)) else asked
    return [d % rank for d in asked] if asked else list(range(rank))


class Squeeze(Rule):
    """A squeeze drops the batch axis when the batch is one.

    `x.squeeze()` removes every axis of length one. At batch 1, or on a replica that gets one row, that includes the
    batch axis: a later line raises, or the model silently returns another shape or other values. A squeeze that makes
    no difference to the result is not reported.

    The repair squeezes the axes that the call squeezes at other sizes.
    """

    code = "FXG201"
    name = "squeeze"

    def find(self, study: Study) -> Iterator[Fault]:
        message, suggestion = (
            "squeeze() also drops the axis of the rows",
            "name the axes, as in squeeze(-1) or flatten(1)",
        )
        return harmful_squeezes(study, lambda call: not squeezes_index(call), message, suggestion)


def squeezes_index(call: Call) -> bool:
    source = call.inputs[0].source
    return source is not None and source.name in ("nonzero", "argwhere")


def harmful_squeezes(study: Study, wanted: Callable[[Call], bool], message: str, suggestion: str) -> Iterator[Fault]:
    if not any(map(wanted, study.calls("squeeze", "squeeze_"))):
        return
    verdicts: dict[Any, bool] = {}
    for run in (*study.runs, *forced_runs(study, hits=1)):
        lines: dict[Location, _Line] = {}
        for call in run.calls:
            if (
                call.name in ("squeeze", "squeeze_")
                and call.site.repairable
                and wanted(call)
                and (kept := _lost_axes(study, call))
            ):
                _, repair = lines.setdefault(call.location, {}).setdefault(call.site, (call, KeepAxes({})))
                repair.kept[call.inputs[0].rank] = kept

        def harms(sites: _Line) -> bool:
            key = (*sites, run.failure and (run.failure.kind, run.failure.location))
            if key not in verdicts:
                verdicts[key] = _repair_changes(study, run, [(site, repair) for site, (_, repair) in sites.items()])
            return verdicts[key]

        harmful = _plainly_harmful(study, run, lines) or [sites for sites in lines.values() if harms(sites)]
        together = {site: entry for sites in lines.values() for site, entry in sites.items()}
        if not harmful and len(lines) > 1 and harms(together):
            harmful = [together]
        for call, repair in (entry for sites in harmful for entry in sites.values()):
            forced = run.case.force is not None
            yield Fault.at(
                call,
                study.sizes if forced else study.reach(run),
                message,
                repair=repair,
                suggestion=suggestion,
                explains=[run.failure] if run.failure else [],
                warning=forced,
            )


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
            makers = (value.source, *value.source.ancestors())
            causes = {call.location for call in makers if call.site in lines.get(call.location, ())}
            if len(causes) == 1:
                found.update({location: lines[location] for location in causes})
    return list(found.values())


def _lost_axes(study: Study, call: Call) -> tuple[int, ...]:
    """The axes whose length varies, if the call has dropped one of them."""
    x = call.inputs[0]
    if not call.outputs or call.outputs[0].rank == x.rank:
        return ()
    varying = study.varying(call, x)
    kept = tuple(d for d in range(x.rank) if varying[d] or (d == 0 and x.selected))
    if len(call.inputs) > 1:  # the axis is given as a tensor, whose value is not recorded
        asked = list(range(x.rank))
    else:
        asked = _asked(x.rank, call.args[1:], {k: v for k, v in call.kwargs.items() if k != "input"})
    return kept if any(x.shape[d] == 1 and d in asked for d in kept) else ()


def _repair_changes(study: Study, run: Run, plan: list[tuple[Site, KeepAxes]]) -> bool:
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
        others_work = any(not other.failure and other.size != run.size for other in study.runs) or bool(run.case.force)
        return after is None and others_work and not trial.same_output(witness)
    if after is None:
        return True
    moved = (after.site, after.kind, after.message) != (before.site, before.kind, before.message)
    return moved and (not trial.raised or (witness.raised and len(trial.calls) >= len(witness.calls)))
