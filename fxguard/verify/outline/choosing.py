"""Choose the comparisons that are worth making in outline, and that an outline can vouch for."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from ...contract.records import Case, Trace
from ...core.shortcuts import TURNED_OFF, Declined, Shortcut
from ...diagnose.rounds import Diagnosis
from ...sweep.result import Sweep
from ..outcome import Check
from .known_calls import KnownCalls


class Outlining:
    """Decides for each check in one mode whether an outline will do. `swept` is of the first round."""

    def __init__(self, diagnosis: Diagnosis, swept: Sweep) -> None:
        self.original = swept.runner.real
        last = [each.runner.real for each in diagnosis.rounds[-1].sweeps if each.training == swept.training]
        self.repaired = last[0] if last else {}
        # Only some runs look for compiled code, which would work on an outline's blank tensors unseen.
        self.calls_compiled_code = any(trace.extension or trace.needs_data for trace in self.original.values())
        self.has_exact_repairs = all(repair.exact for _, repair in diagnosis.repairs)

    @cached_property
    def known_calls(self) -> KnownCalls:
        return KnownCalls(trace for trace in {*self.original.values(), *self.repaired.values()} if not trace.error)

    def outlined(self, check: Check) -> Check | Declined:
        """Return the same check in outline, or why it needs full runs."""
        if declined := self._why_not_for(check):
            return declined
        case = check.case
        original = self.original.get(Case(case.size))
        steps = [self.repaired.get(Case(size)) for size in (*case.before, case.size)]
        if original is None or not all(trace and _depends_on_shapes_alone(trace) for trace in steps):
            return Declined("no run shows that the patched model depends on shapes alone")
        if max(trace.bytes for trace in steps if trace) <= check.program.policy.outlined_bytes:
            return Declined("full runs are small enough")
        if original.error and not original.error.in_backward:
            return replace(check, known_calls=self.known_calls, original_is_wrong=True)
        if check.original_is_wrong or not _depends_on_shapes_alone(original):
            return Declined("a fault that raises nothing may act only on some values")
        return replace(check, known_calls=self.known_calls)

    def _why_not_for(self, check: Check) -> Declined | None:
        """Return the reason that rules an outline out, whatever the sweep's runs have shown."""
        if Shortcut.OUTLINE not in check.program.policy.shortcuts:
            return TURNED_OFF
        if check.program.device.type != "cpu":
            return Declined("the kernels of a GPU are what is being tested")
        if check.rehearsal or check.case != Case(check.case.size, before=check.case.before):
            return Declined("the case was chosen for its values or its lengths")
        if self.calls_compiled_code:
            return Declined("the model calls compiled code")
        return None if self.has_exact_repairs else Declined("a repair changes the result where the model works")


def _depends_on_shapes_alone(trace: Trace) -> bool:
    """Whether the run worked, made only torch's own calls, and let no value steer it."""
    if trace.error or trace.non_finite or trace.reads or not trace.calls:
        return False
    return not any(call.is_kernel or call.can_fail_on_values for call in trace.calls if call.name != "_assert")
