"""Choose the comparisons that are worth making in outline, and that an outline can vouch for."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from ...contract.records import Case, Trace
from ...diagnose.rounds import Diagnosis
from ...sweep.sweep import Sweep
from ..outcome import Check
from .known_calls import KnownCalls


class Outlining:
    """For one mode. `swept` is of the first round."""

    def __init__(self, diagnosis: Diagnosis, swept: Sweep) -> None:
        self.original = swept.runner.real
        last = [each.runner.real for each in diagnosis.rounds[-1].sweeps if each.training == swept.training]
        self.repaired = last[0] if last else {}
        # Only some runs look for compiled code, which would work on an outline's blank tensors unseen.
        calls_compiled_code = any(trace.extension or trace.needs_data for trace in self.original.values())
        self.is_possible = not calls_compiled_code and all(repair.exact for _, repair in diagnosis.repairs)

    @cached_property
    def known_calls(self) -> KnownCalls:
        return KnownCalls(trace for trace in {*self.original.values(), *self.repaired.values()} if not trace.error)

    def outlined(self, check: Check) -> Check | None:
        """The same check in outline, or None if it needs full runs."""
        case, program = check.case, check.program
        if program.device.type != "cpu" or check.rehearsal or not self.is_possible:
            return None
        if case != Case(case.size, before=case.before):  # it is there for its values
            return None
        original = self.original.get(Case(case.size))
        steps = [self.repaired.get(Case(size)) for size in (*case.before, case.size)]
        if original is None or not all(trace and _depends_on_shapes_alone(trace) for trace in steps):
            return None
        if max(trace.bytes for trace in steps if trace) <= program.policy.outlined_bytes:
            return None
        if original.error and not original.error.in_backward:
            return replace(check, known_calls=self.known_calls, original_is_wrong=True)
        if check.original_is_wrong or not _depends_on_shapes_alone(original):
            return None  # a fault that raises nothing may act only on some values
        return replace(check, known_calls=self.known_calls)


def _depends_on_shapes_alone(trace: Trace) -> bool:
    """Whether the run worked, made only torch's own calls, and let no value steer it."""
    if trace.error or trace.non_finite or trace.reads or not trace.calls:
        return False
    return not any(call.is_kernel or call.can_fail_on_values for call in trace.calls if call.name != "_assert")
