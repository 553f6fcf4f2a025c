"""Look for what goes wrong without raising: values that are not finite, and outputs of another rank."""

from __future__ import annotations

import torch

from ..contract.cover import Basis, Cover
from ..contract.records import Kind, Symptom, Trace, values_in
from ..core import tree
from ..repair import Site
from ..sizes import SizeSet
from .program import Program
from .real import run_real


def silent_symptom(program: Program, trace: Trace, reference: Trace) -> Symptom | None:
    """`reference` shows what a right result looks like."""
    for name, is_nan in trace.non_finite.items():
        if is_nan or name not in reference.non_finite:  # infinity is often a mask
            return _non_finite(program, trace, name)
    expected = dict(values_in(reference.output))
    for path, value in values_in(trace.output):
        if path in expected and expected[path].rank != value.rank:
            message = (
                f"{tree.spell('output', path)} has shape {tuple(map(int, value.shape))}, but "
                f"{expected[path].shape} at batch {reference.size}, and nothing is raised"
            )
            call = value.source
            site, location = (call.site, call.location) if call else (Site(""), program.location())
            return Symptom(Kind.SHAPE, message, site, location, None, [value])
    return None


def _non_finite(program: Program, trace: Trace, name: str) -> Symptom:
    """Run again to find the call that first made the value `name` non-finite."""
    is_nan = trace.non_finite[name]
    message = f"{name} is {'NaN' if is_nan else 'infinite'}, and nothing is raised"
    watched = Cover(run_real(program, trace.case, is_bad=torch.isnan if is_nan else torch.isinf), SizeSet(), Basis.RAN)
    suspects = [call for call in watched.calls if call.non_finite]
    output = next((v for path, v in watched.outputs() if tree.spell("output", path) == name), None)
    if output is not None and output.source is not None:  # some NaNs are made and then masked
        reaching = {output.source, *output.source.ancestors()}
        suspects = [call for call in suspects if call in reaching]
    culprit = trace.by_key.get(suspects[0].key) if suspects else None
    if culprit is not None:
        return Symptom(Kind.NON_FINITE, message, culprit.site, culprit.location, culprit, culprit.inputs)
    module = "" if name.startswith("output") else name.split(" ")[-1].rpartition(".")[0]
    last = next((call for call in reversed(trace.calls) if call.site.module == module), None)
    return Symptom(Kind.NON_FINITE, message, Site(module), last.location if last and module else program.location())
