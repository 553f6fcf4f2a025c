"""Look for what goes wrong without raising: values that are not finite, outputs of another rank, and stray writes."""

from __future__ import annotations

import torch

from ..contract.cover import Basis, Cover
from ..contract.points import NO_POINTS
from ..contract.records import Kind, Product, Role, Symptom, Trace
from ..core import ops, tree
from ..repair import Site
from ..steps.stepper import LOSS, PREDICTION
from .program import Program
from .real import run_real


def silent_symptom(program: Program, trace: Trace, reference: Trace) -> Symptom | None:
    """Return what is wrong with a run that did not raise, if anything is.

    `reference` shows what a right result looks like.
    """
    if product := first_non_finite(trace, reference):
        return _non_finite(program, trace, product)
    return _other_rank(program, trace, reference) or _stray_write(trace, reference)


def first_non_finite(trace: Trace, reference: Trace) -> Product | None:
    for product, is_nan in trace.non_finite.items():
        # Infinity is often a mask, and an attribute may hold NaN to say "no value yet". So may a prediction.
        is_kept = product.role is Role.ATTRIBUTE or product.startswith(PREDICTION)
        may_be_meant = (not is_nan and product != str(LOSS)) or is_kept
        if not may_be_meant or product not in reference.non_finite:
            return product
    return None


def _non_finite(program: Program, trace: Trace, product: Product) -> Symptom:
    """Run again to find the call that first made the product non-finite."""
    is_nan = trace.non_finite[product]
    message = f"{product} is {'NaN' if is_nan else 'infinite'}, and nothing is raised"
    watched = Cover(run_real(program, trace.case, is_bad=torch.isnan if is_nan else torch.isinf), NO_POINTS, Basis.RAN)
    suspects = [call for call in watched.calls if call.non_finite and call.name not in ops.UNINITIALISED]
    output = next((v for path, v in watched.outputs() if tree.spell("output", path) == product), None)
    if output is not None and output.source is not None:  # some NaNs are made and then masked
        reaching = set(output.makers())
        suspects = [call for call in suspects if call in reaching]
    culprit = trace.by_key.get(suspects[0].key) if suspects else None
    if culprit is not None:
        return Symptom(Kind.NON_FINITE, message, culprit.site, culprit.location, culprit, culprit.inputs)
    last = next((call for call in reversed(trace.calls) if call.site.module == product.module), None)
    location = last.location if last and product.module else program.location()
    return Symptom(Kind.NON_FINITE, message, Site(product.module), location)


def _other_rank(program: Program, trace: Trace, reference: Trace) -> Symptom | None:
    for path, value in trace.results.items():
        expected = reference.results.get(path)
        is_one_number = path == (LOSS,) and value.shape in ((), (1,))  # backward takes either
        if expected is not None and expected.rank != value.rank and not is_one_number:
            message = (
                f"{tree.spell('output', path)} has shape {tuple(map(int, value.shape))}, but "
                f"{expected.shape} {_in_reference(trace, reference)}, and nothing is raised"
            )
            call = value.source
            site, location = (call.site, call.location) if call else (Site(""), program.location())
            return Symptom(Kind.SHAPE, message, site, location, None, [value])
    return None


def _stray_write(trace: Trace, reference: Trace) -> Symptom | None:
    """Return the symptom of a call that writes to a copy at other sizes, and to the model's own state here."""
    for call in trace.calls:
        twin = reference.by_key.get(call.key) if call.overwrites else None
        is_named = twin is not None and twin.inputs[:1] and twin.inputs[0].source is None  # as by `buffer.resize_`
        if twin is not None and not twin.overwrites and not is_named:
            message = (
                f"{call.name}() overwrites {call.overwrites}, though {_in_reference(trace, reference)} it writes to "
                "a copy, and nothing is raised"
            )
            return Symptom(Kind.STATE, message, call.site, call.location, call, call.inputs)
    return None


def _in_reference(trace: Trace, reference: Trace) -> str:
    return "at the example's sizes" if trace.case.lengths else f"at batch {reference.size}"
