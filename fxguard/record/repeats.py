"""Keep the rows that fxguard repeats from failing a model whose own data would have no repeats."""

from __future__ import annotations

import torch

from ..contract.records import Case, Role, Trace
from ..core.clock import Clock
from ..inputs.example import Example
from .program import Program
from .real import Samples, run_real
from .silent import first_non_finite

_NOISE = 0.02  # above the rounding of half precision
_NOISE_FOR_FACTORS = 0.5  # rows that are merely close still leave a kernel matrix singular


def run_fairly(
    program: Program,
    case: Case,
    reference: Trace | None,
    clock: Clock | None,
    samples: Samples | None = None,
    brief: bool = False,
) -> Trace:
    """Make a real run. If its values go wrong only while its repeated rows are equal, return one in which they differ.

    Equal rows are at distance zero, where a root has no gradient, and they leave a covariance singular.
    """
    trace = run_real(program, case, samples=samples, brief=brief, clock=clock)
    if not program.example.repeats_rows(case) or not _fails_on_values(trace, reference):
        return trace
    is_singular = trace.error is not None and trace.error.error_type is torch.linalg.LinAlgError
    noise = _NOISE_FOR_FACTORS if is_singular else _NOISE
    untied = run_real(program, case, samples=samples, brief=brief, clock=clock, noise=noise)
    return trace if untied.error or _fails_on_values(untied, reference) else untied


def _fails_on_values(trace: Trace, reference: Trace | None) -> bool:
    if trace.error is None:
        return bool(first_non_finite(trace, reference) if reference else trace.non_finite)
    is_own_check = trace.error.call is None and bool(trace.reads)
    return is_own_check or (trace.error.call is not None and trace.error.call.can_fail_on_values)


def refuses_repeats(example: Example, trace: Trace) -> bool:
    """Whether the model's own code raised on counting an input's distinct values, which only our repeats made fewer."""
    if trace.error is None or trace.error.call is not None or not example.repeats_rows(trace.case):
        return False
    count = trace.reads[-1] if trace.reads else None
    if count is None or count.name != "unique" or count.inputs[0].role is not Role.INPUT:
        return False
    return count.location == trace.error.location or count is trace.calls[-1]
